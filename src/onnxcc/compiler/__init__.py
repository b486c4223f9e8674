"""The back end: from traced tensors to a schedule, a memory plan, statements, and last of all C."""
