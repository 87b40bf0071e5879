"""Name the cause in a log, a traceback or a pasted thread.

`text` flattens the log, `scan` finds the patterns in it, `statements` gathers the facts,
`judges` and `names` decide ambiguous messages, and `reading` ranks what was found.
"""

from apexjit.doctor.logs.reading import explain

__all__ = ["explain"]
