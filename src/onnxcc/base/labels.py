"""What a model's strings and maps are to its generated code, which knows only numbers."""

from dataclasses import dataclass, field


@dataclass
class Labels:
    """A string is its position in `vocabulary`, and a list of maps is the matrix of its values."""

    vocabulary: list[str] = field(default_factory=list)
    strings: list[str] = field(default_factory=list)  # the inputs and outputs that hold strings
    maps: dict[str, list[int] | list[str]] = field(default_factory=dict)  # the keys, by output

    def __bool__(self) -> bool:
        return bool(self.strings or self.maps)
