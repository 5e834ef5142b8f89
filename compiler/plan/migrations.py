"""How the plans of earlier releases are read. Checkpoints hold them, so no step is ever removed.

A new field whose default is what an older plan meant needs no step.
"""

from distrl.compiler.plan.formats import Format
from distrl.compiler.plan.plan import FORMAT_VERSION

PLAN_FORMAT = Format(FORMAT_VERSION, {2: ()})
