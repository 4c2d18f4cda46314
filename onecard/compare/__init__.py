"""Our step beside others: `onecard verify` checks its result, and `onecard bench` its memory and time."""
