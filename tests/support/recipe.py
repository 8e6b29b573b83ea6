"""A config in the manner of OVMS's llama-swap recipe."""

_ENTRY = """\
  NAME:
    cmd: |
      powershell -NoProfile -Command "ovms.exe --add_to_config --model_name ${MODEL_ID}; sleep 9999"
    proxy: ${base_url}
    checkEndpoint: models/${MODEL_ID}
"""


def recipe(*names):
    entries = "".join(_ENTRY.replace("NAME", name) for name in names)
    return f"macros:\n  base_url: http://127.0.0.1:8000/v3\nmodels:\n{entries}"
