"""What every part of a job file shares: no unknown keys, and perhaps a short form."""

from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    model_validator,
)

from batchllm.job.yaml_source import Text


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            value = cls.from_short_form(value)
        if not isinstance(value, dict):
            return value
        return {
            key: item
            for key, item in value.items()
            if item is not None and not (isinstance(item, Text) and item.is_null)
        }

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return value
