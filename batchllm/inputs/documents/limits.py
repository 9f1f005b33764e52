"""What one document may cost."""

from typing import NamedTuple


class Limits(NamedTuple):
    file_bytes: int = 1 << 30
    memory: int = 2 << 30
    cpu_seconds: float = 60
    seconds: float = 180  # by the clock, which also runs while the machine is busy
    characters: int = 16 << 20

    @property
    def too_large(self) -> str:
        return f"the file is larger than the limit of {self.file_bytes >> 20:,} MiB. Split it"

    @property
    def too_much_memory(self) -> str:
        return f"reading it takes more than the limit of {self.memory >> 20:,} MiB of memory"

    @property
    def too_slow(self) -> str:
        return f"reading it takes longer than the limit of {self.cpu_seconds:g} seconds"

    @property
    def too_much_text(self) -> str:
        return f"its text is larger than the limit of {self.characters >> 20} Mi characters"
