"""Takes secrets off this process's command line, which `ps` shows and Ray and W&B record."""

import sys
from collections.abc import Collection

from distrl.compiler.plan.secret_patterns import masked


def mask_command_line(secrets: Collection[str]) -> None:
    shown = [masked(word, secrets) for word in sys.orig_argv]
    if shown != sys.orig_argv:
        from distrl.runtime.workers.compat import set_process_title

        sys.argv[:], sys.orig_argv[:] = [masked(word, secrets) for word in sys.argv], shown
        set_process_title(" ".join(shown))
