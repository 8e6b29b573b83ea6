"""Baselines and sample models. They need heavy imports, so they run only as subprocesses."""
