"""Programs that need heavy imports. They run only as subprocesses."""
