"""Cell values that stand for a missing label instead of a class."""

import re
from collections.abc import Collection

# How pandas, R, SQL, JavaScript and spreadsheet users write an empty cell. Case matters: Na is
# sodium.
_MISSING_VALUE = re.compile(
    r"-?(nan|NaN|NAN)|NA|<NA>|NaT|[Nn]/[Aa]|[Nn]one|NONE|[Nn]ull|NULL|\\N|undefined|\(blank\)"
    r"|[-\N{EN DASH}\N{EM DASH}]+"
)
_UNLABELED_VALUE = re.compile(
    r"(?i:un-?labell?ed|unannotated|__ignore__)|\?+|#N/A|#[A-Z/0]{3,5}[!?]"
)
# Each key is read as a class, not as a placeholder, if most other class names match its pattern.
# Examples of such class lists: (None, Mild, Severe), (NA, EU) and (-, +).
_OTHER_CLASS_PATTERNS = {
    "none": r".+",
    "None": r"[A-Z].*",
    "NONE": r"[^a-z]+",
    "NA": r"[A-Z]{2}",
    "-": r"\D",
    "?": r"\D",
}


def is_placeholder(value: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(value)) or is_unlabeled(value)


def is_unlabeled(value: str) -> bool:
    """Whether `value` marks an unknown label, as opposed to an empty label set."""
    return bool(_UNLABELED_VALUE.fullmatch(value))


def find_placeholders(values: Collection[str]) -> set[str]:
    """Return the placeholders among the distinct `values` of a column with one value per row."""
    placeholders = set(filter(is_placeholder, values))
    names = [value for value in values if value not in placeholders]
    return placeholders - {
        value
        for value in placeholders & _OTHER_CLASS_PATTERNS.keys()
        if 2 * sum(bool(re.fullmatch(_OTHER_CLASS_PATTERNS[value], n)) for n in names) > len(names)
    }
