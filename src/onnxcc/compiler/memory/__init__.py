"""Memory planning: places the buffers of a schedule in one arena, for every size at once."""
