"""Adds the flag without which an embedder or a reranker answers every request with HTTP 501."""

from llamafit.launch.job import Job
from llamafit.llamacpp.arguments import parse_flag
from llamafit.model.files import File
from llamafit.model.shape import read_model


def add_embedding_flag(job: Job, file: File) -> Job:
    """Return the job with --embeddings or --reranking, if the model's header calls for one."""
    if job.settings.embeddings:
        return job
    model = read_model(file.name, file.header, job.settings.override_kv)
    ranks = model.pooling == "rank" or any(t.name.startswith("cls.") for t in model.tensors)
    if model.is_decision_model or not (ranks or model.pools or not model.traits.cache):
        return job
    flag = "--reranking" if ranks and job.settings.pooling in (None, "rank") else "--embeddings"
    return job.with_arguments([*job.arguments, parse_flag((flag,), job.build)])
