"""The template variables by which each family switches its thinking on and off."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Arguments = dict[str, Any]

# The value for on, and the one for off.
_SWITCHES = {
    "enable_thinking": (True, False),
    "thinking": (True, False),  # DeepSeek, Granite, Kimi
    "reasoning": (True, False),  # Cohere
    "disable_reasoning": (False, True),
    "thinking_mode": ("enabled", "disabled"),  # MiniMax
    "thinking_budget": (-1, 0),  # Seed
}
_LEVELS = ("reasoning_effort", "reasoning_strength")
_LOWEST_LEVELS = ("no_think", "none", "minimal")


class Switch(NamedTuple):
    """Both are empty if the template has none."""

    on: Arguments
    off: Arguments

    @property
    def is_a_level(self) -> bool:
        return bool(self.on.keys() & _LEVELS)


def find_switch(source: str, prompt_with: Callable[[Arguments], str]) -> Switch:
    on: Arguments = {}
    off: Arguments = {}
    for name, (yes, no) in _SWITCHES.items():
        if name in source and prompt_with({name: yes}) != prompt_with({name: no}):
            on[name], off[name] = yes, no
    # A template may print any level, but the model knows only those that it names.
    named = (level for level in _LOWEST_LEVELS if re.search(f"['\"]{level}['\"]", source))
    lowest = next(named, "low")
    for name in () if off else _LEVELS:
        if name in source and prompt_with({name: lowest}) not in ("", prompt_with({name: "high"})):
            on[name], off[name] = "high", lowest
    return Switch(on, off)
