"""Inject a fault into a server and every process that it starts."""


def injected(home, code):
    """The environment in which each Python process runs `code` first."""
    folder = home / "faults"
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code, encoding="utf-8")
    return {"PYTHONPATH": str(folder)}
