"""What every operation stands on: arrays, checks, plans, and the compilers and launchers of each device."""
