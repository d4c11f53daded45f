"""An embedder or a reranker is started as one."""

import pytest

from tests import support
from tests.support import zoo


def test_an_embedder_answers(debian, tmp_path):
    argv = [*support.LLAMAFIT, "serve", zoo("nomic-embed-text-v1.5"), "--server", debian]
    with support.serving(argv, tmp_path) as served:
        assert served.started()
        assert len(served.call("/v1/embeddings", {"input": "Hello"})["data"][0]["embedding"]) == 768


@pytest.mark.parametrize(
    ("name", "pooling_type", "flags", "added"),
    [
        ("nomic-embed-text-v1.5", 0, "", ["--embeddings"]),
        ("qwen3-0.6b", 3, "", ["--embeddings"]),
        ("qwen3-0.6b", 4, "", ["--reranking"]),
        ("qwen3-0.6b", 4, "--pooling last", ["--embeddings"]),
        ("qwen3-0.6b", 4, "--embeddings", ["--embeddings"]),
        ("qwen3-0.6b", 0, "", []),
    ],
)
def test_the_header_decides(cli, name, pooling_type, flags, added):
    key = f"{support.model(name).architecture}.pooling_type=int:{pooling_type}"
    result = cli("flags", zoo(name), "--override-kv", key, *flags.split(), "--gpu", "8G")
    assert [word for word in result.out.split() if word in ("--embeddings", "--reranking")] == added
