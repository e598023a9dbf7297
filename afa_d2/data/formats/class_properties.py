"""Finding the attribute that holds the class, in formats whose attributes are free-form."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Properties = Mapping[str, Any]

_CLASS_KEYS = (
    *("class", "classification", "class_name", "classname", "label", "category"),
    *("class_id", "classid", "label_id", "category_id"),
)
_MAX_CLASS_LIKE_VALUES = 50


def get_class_name(properties: Properties, keys: Sequence[str]) -> str:
    """Return the first non-empty value among the keys, in any letter case, or an empty string.

    Args:
        properties: of one annotation.
        keys: from `select_class_keys`.
    """
    values = {str(key).casefold(): value for key, value in properties.items()}
    return next(filter(None, (_convert_to_name(values.get(key.casefold())) for key in keys)), "")


def select_class_keys(all_properties: Sequence[Properties]) -> tuple[str, ...]:
    """Return the conventional keys that are in use. ``name`` counts only if it is class-like."""
    values_by_key = _collect_values(all_properties)
    keys = tuple(key for key in _CLASS_KEYS if key in values_by_key)
    if not keys and "name" in list_class_like_keys(all_properties, min_value_count=1):
        return ("name",)
    return keys


def list_class_like_keys(
    all_properties: Sequence[Properties], min_value_count: int = 2
) -> list[str]:
    """Return the keys that most annotations have, with few values that repeat.

    Args:
        all_properties: of each annotation.
        min_value_count: of distinct values.
    """
    return [
        key
        for key, values in _collect_values(all_properties).items()
        if 2 * len(values) > len(all_properties)
        and min_value_count
        <= len(set(values))
        <= min(max(len(values) / 2, 2), _MAX_CLASS_LIKE_VALUES)
    ]


def _collect_values(all_properties: Iterable[Properties]) -> dict[str, list[str]]:
    values_by_key = defaultdict(list)
    for properties in all_properties:
        for key, value in properties.items():
            if name := _convert_to_name(value):
                values_by_key[str(key).casefold()].append(name)
    return values_by_key


def _convert_to_name(value: Any) -> str:
    if isinstance(value, dict):  # QuPath's classification, or VIA's check boxes
        checked_keys = [key for key, is_checked in value.items() if is_checked is True]
        return _convert_to_name(value.get("name", "+".join(checked_keys)))
    if isinstance(value, float):  # a numeric column with nulls
        return "" if value != value else f"{value:.15g}"
    return "" if value is None else str(value).strip()
