"""Draws the README's picture from a real run on a simulated card: python -m docs.picture"""

import io
import os
import re
import tempfile

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from tests import support

CARD = "RTX 3060:12288:8.6:used=400:bus=192:clock=7501"
COMMAND = "explain qwen3-30b-a3b.gguf -c 32k"


def main():
    with tempfile.TemporaryDirectory() as folder:
        path = f"{support.LAB / 'cuda-7880/bin'}{os.pathsep}{os.environ['PATH']}"
        settings = {"PATH": path, "XDG_STATE_HOME": folder, "FORCE_COLOR": "1", "COLUMNS": "80"}
        options = {"cwd": support.ZOO, "env": os.environ | settings | {"TERM": "xterm"}}
        screen = support.run(*COMMAND.split(), before=support.on_cards(CARD), **options).stdout
    console = Console(file=io.StringIO(), record=True, width=80)
    console.print(Text.from_ansi(screen.rstrip()))
    without_web_fonts = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.S)
    template = without_web_fonts.replace("Fira Code", "Menlo, DejaVu Sans Mono, Consolas")
    template = template.replace("<svg ", '<svg xml:space="preserve" ')
    picture = console.export_svg(title=f"llamafit {COMMAND}", code_format=template)
    (support.ROOT / "docs/explain.svg").write_text(picture)


if __name__ == "__main__":
    main()
