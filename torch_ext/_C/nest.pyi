import enum

class LoopAllocations(enum.Enum):
    relax = 0
    keep = 1
    error = 2
