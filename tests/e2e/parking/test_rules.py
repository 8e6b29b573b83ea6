import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.fuzzing import SCALE
from support.server import needs_parking

pytestmark = needs_parking


@pytest.mark.parametrize(
    "scenario",
    [
        "random_allocations_keep_their_contents",
        "a_spill_is_sliced_and_later_ones_write_only_changes",
        "one_false_header_is_left_alone",
        "false_headers_in_a_threads_arena_are_passed_over",
        "more_false_headers_are_retried_then_refused",
        "a_failed_write_or_sync_leaves_memory_private_and_writable",
        "memory_is_read_only_while_it_is_written_out",
        "freed_blocks_give_their_disk_space_back",
        "the_disk_limit_is_kept",
        "only_pages_that_hold_data_are_stored_and_prefetched",
        "the_file_is_private_and_has_no_name",
        "tmpfs_is_refused",
        "the_interpreter_can_work_during_a_spill",
    ],
)
def test_rule(scenario, home):
    result = subprocess.run(
        [
            sys.executable,
            "-X",
            "faulthandler",
            Path(__file__).with_name("scenarios.py"),
            scenario,
            home,
            str(SCALE),
        ],
        env={**os.environ, "PYTHONMALLOC": "malloc", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
