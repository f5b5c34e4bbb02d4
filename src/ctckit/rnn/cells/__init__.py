"""Each cell's arithmetic, for the CPU (`.py`) and the GPU (`.cuh`). The recurrence around it is elsewhere."""
