"""Reads a workload from CSV or JSON Lines, as people's tools save them."""

import csv
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from tpullm.base.arguments import bare_name
from tpullm.base.arguments import config_check as check
from tpullm.base.files import read_bytes, read_text
from tpullm.bench import cells
from tpullm.bench.cells import UNITS, TimeColumn
from tpullm.bench.published import Layout, layout_of
from tpullm.bench.workload import Request
from tpullm.errors import CheckpointError, ConfigError

FileRow = tuple[str, Mapping[str, object]]
"""Where a request stands in the file, and its values under the file's own names."""

_TIME_NAMES = ("arrival_time", "arrival", "arrived_at", "time", "timestamp")
_NAMES = {
    "input_len": "input_length input_tokens prompt_len prompt_length prompt_tokens context_tokens "
    "request_tokens num_prefill_tokens",
    "output_len": "output_length output_tokens max_tokens completion_tokens generated_tokens response_tokens "
    "num_decode_tokens max_new_tokens",
    "prompt": "text",
    "prompt_token_ids": "",
    "arrival_time": " ".join(_TIME_NAMES),
    "prefix_len": "prefix_length prefix_tokens",
    "prefix_id": "",
    "priority": "",
    "hash_ids": "",
    "hash_block_size": "",
    "metadata": "",
}
_FIELDS = {
    name.replace("_", ""): field for field, others in _NAMES.items() for name in (field, *others.split())
} | {
    (name + spelling).replace("_", ""): f"arrival_{key}"
    for name in _TIME_NAMES
    for key, unit in UNITS.items()
    for spelling in (key, unit.name, *unit.spellings)
}
_TIME_UNITS = {"arrival_time": None} | {f"arrival_{key}": key for key in UNITS}
_LIKE_A_TIME = re.compile(r"time|arriv|date|offset|^(t|ts|start|sent|created)(_|$)|_(at|ts)$", re.IGNORECASE)
_DELIMITERS = ",;\t|"
_WANTED = "input_len or prompt, and output_len"


class _Options(NamedTuple):
    output_len: int | None
    hash_block_size: int | None
    time_scale: float
    time_unit: str | None


def read_workload(
    path: str | os.PathLike[str],
    *,
    output_len: int | None = None,
    time_scale: float = 1.0,
    time_unit: str | None = None,
    hash_block_size: int | None = None,
) -> list[Request]:
    """Read the requests of a CSV, JSON Lines or JSON file. docs/load.md lists the columns.

    `output_len` serves the requests that have none. Times count from the earliest, and are multiplied by
    `time_scale`: 0.5 replays twice as fast, and 0 sends everything at once.
    `time_unit` is "s", "ms", "us", "ns", "min" or "days", for a column whose name gives no unit.
    `hash_block_size` is the number of tokens for each of `hash_ids`, if it is not the published trace's.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise check.refuse("path", path, "the path of a file")
    check.choice("time_unit", time_unit, [None, *UNITS])
    options = _Options(
        None if output_len is None else check.integer("output_len", output_len, 1),
        None if hash_block_size is None else check.integer("hash_block_size", hash_block_size, 1),
        check.number("time_scale", time_scale, 0),
        time_unit,
    )
    file = Path(path).expanduser()
    try:
        text = _text(file)
        is_json = text.lstrip().startswith(("{", "["))
        lines, delimiter = (list(_json_lines(text)), ",") if is_json else _csv_lines(text)
        requests, remarks = _requests(lines, delimiter, options)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    for remark in remarks:
        warnings.warn(f"{file}: {remark}", stacklevel=2)
    return requests


def _text(file: Path) -> str:
    if not file.exists():
        raise ConfigError("there is no such file")
    try:
        if read_bytes(file, 4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise ConfigError("this is a workbook or an archive; save it as CSV")
        return read_text(file)
    except CheckpointError as error:
        raise ConfigError(str(error).removeprefix(f"{file}").lstrip(", ")) from None


def _json_lines(text: str) -> Iterator[FileRow]:
    """Read objects that follow one another, however they are laid out in lines, or one list of them."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff\x1a]*")
    offset, counted, number = 0, 0, 1
    while (offset := space.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        number, counted = number + text.count("\n", counted, offset), offset
        line = f"line {number}"
        try:
            value, offset = decoder.raw_decode(text, offset)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{line}: not valid JSON: {error}") from None
        for index, item in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"item {index} of the list on {line}" if isinstance(value, list) else line
            if not isinstance(item, dict):
                raise check.refuse(place, item, f"an object with {_WANTED}")
            yield place, item


def _csv_lines(text: str) -> tuple[list[FileRow], str]:
    """The header is the first row with a column of inputs, which may come after a title or a `sep=` line."""
    limit = csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    try:
        rows = text.rstrip("\x1a\0").split("\n")
        for skipped, row in enumerate(rows[:50]):
            for delimiter in sorted(_DELIMITERS, key=row.count, reverse=True):
                header = next(csv.reader([_unpadded(row, delimiter)], delimiter=delimiter), [])
                if {"input_len", "prompt", "prompt_token_ids"} & set(map(_field, header)):
                    body = _unpadded("\n".join(rows[skipped + 1 :]), delimiter)
                    # A prompt may begin with a space, unless the header shows that spaces are only layout.
                    spaced = f"{delimiter} " in row
                    return list(_csv_body(body, header, delimiter, spaced, skipped + 1)), delimiter
    finally:
        csv.field_size_limit(limit)
    raise ConfigError(f"found no header with {_WANTED}; the file begins {text[:60]!r}")


def _unpadded(text: str, delimiter: str) -> str:
    """Strip the spaces that people type around a quoted cell, which `csv` would take for its text."""
    space, edge = " " if delimiter == "\t" else "[ \t]", f"[^\n{delimiter}]"
    return re.sub(rf'(?<!{edge}){space}*+("(?:[^"]++|"")*+"){space}*+(?!{edge})', r"\1", text)


def _csv_body(
    body: str, header: Sequence[str], delimiter: str, spaced: bool, skipped: int
) -> Iterator[FileRow]:
    names = [name.strip() for name in header]
    if len(known := [name for name in names if _field(name)]) > len(set(known)):
        raise ConfigError(f"line {skipped}: a column comes twice in {known}")
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = skipped + 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ConfigError(
                    f"line {number} has {len(row)} cells and the header has {len(header)}; "
                    f"a value with {delimiter!r} in it needs quotes"
                )
            if any(cell.strip() for cell in row) and [cell.strip() for cell in row] != names:
                yield f"line {number}", dict(zip(names, row, strict=False))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = f"a quotation mark is out of place or never closed ({error})"
        raise ConfigError(f"line {number}: {cause}") from None


@lru_cache(maxsize=256)
def _field(name: str) -> str | None:
    """Case, spaces and punctuation do not matter, so "Arrival time (ms)" is arrival_time_ms."""
    return _FIELDS.get(bare_name(name))


def _requests(lines: Sequence[FileRow], delimiter: str, options: _Options) -> tuple[list[Request], list[str]]:
    if not lines:
        raise ConfigError("it holds no requests")
    names = dict.fromkeys(name for _, values in lines for name in values)
    layout, scale = layout_of(set(map(bare_name, names))), options.time_scale
    if options.hash_block_size is None:
        options = options._replace(hash_block_size=layout.hash_block_size)
    elif "hash_ids" not in map(_field, names):
        raise ConfigError(f"hash_block_size={options.hash_block_size} does nothing without a hash_ids column")
    keys = _metadata_keys(names, layout)
    time_names = [name for name in names if _field(name) in _TIME_UNITS]
    unknown = [name for name in names if name.strip() and not _field(name) and name not in keys]
    if scale and not time_names and (likely := next(filter(_LIKE_A_TIME.search, unknown), None)):
        raise ConfigError(
            f"no column has a known name for times, and {likely!r} may hold them. Rename it arrival_time, "
            "or pass time_scale=0 (--time-scale 0) to send every request at once"
        )
    column = [values.get(name) for _, values in lines for name in time_names]
    time_column = TimeColumn(column, delimiter, options.time_unit, layout.time_unit)
    requests, times, failed, partly_hashed = [], [], [], []
    for place, values in lines:
        try:
            by_field = _by_field(values)
            counts = _counts(by_field, delimiter)
            if layout.lists_failures and 0 in (counts.get("input_len"), counts.get("output_len")):
                failed.append(place)
                continue
            published = {key: values[name] for name, key in keys.items() if not _is_blank(values.get(name))}
            metadata = _metadata(by_field.get("metadata"), published, layout, delimiter)
            requests.append(_request(by_field, counts, metadata, options))
            if _is_partly_hashed(requests[-1]):
                partly_hashed.append(place)
            field = next((field for field in reversed(_TIME_UNITS) if field in by_field), "arrival_time")
            times.append(time_column.seconds(by_field.get(field), _TIME_UNITS[field]) if time_names else 0.0)
        except ConfigError as error:
            raise ConfigError(f"{place}: {error}") from None
    if not requests:
        raise ConfigError("it holds only failed calls, which have 0 tokens")
    if scale:
        time_column.check_assumed_unit()
    first = min(times)
    times = [round(time - first, 6) * scale for time in times]
    placed = [replace(request, arrival_time=time) for request, time in zip(requests, times, strict=True)]
    remarks = [f"these columns are not used: {', '.join(map(repr, unknown))}"] if unknown else []
    if unit := time_column.inferred_unit:
        remarks.append(f"the times are read as {UNITS[unit].name} since 1970; name the column time_{unit}")
    if failed:
        remarks.append(f"skipped the failed calls, which have 0 tokens: {_some_of(failed, lines)}")
    if partly_hashed:
        remarks.append(
            f"hash_ids cover only the start of the prompt in {_some_of(partly_hashed, lines)}. The rest is "
            "shared with no other; if an id stands for more tokens, pass hash_block_size (--hash-block-size)"
        )
    return placed, remarks


def _some_of(places: Sequence[str], lines: Sequence[FileRow]) -> str:
    return f"{len(places):,} of {len(lines):,} rows, first {places[0]}"


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _by_field(values: Mapping[str, object]) -> dict[str, Any]:
    by_field: dict[str, object] = {}
    for name, value in values.items():
        field = _field(name)
        if field is None or _is_blank(value):
            continue
        if field in by_field and by_field[field] != value:
            raise ConfigError(f"{name!r} and another column both give {field}; remove one")
        by_field[field] = value
    return by_field


def _metadata_keys(names: Iterable[str], layout: Layout) -> dict[str, str]:
    """Map the file's names of a published trace's other columns to the published spellings."""
    spellings = {bare_name(key): key for key in layout.metadata}
    return {name: spellings[bare_name(name)] for name in names if bare_name(name) in spellings}


def _metadata(cell: object, published: Mapping[str, object], layout: Layout, delimiter: str) -> object:
    """Join a row's own `metadata` and its values in a published trace's other columns."""
    given = cells.json_value("metadata", cell)
    others = {
        key: cells.whole_number(key, value, delimiter)
        if key in layout.counts
        else cells.json_value(key, value)
        for key, value in published.items()
    }
    if not others:
        return given
    if not isinstance(given, dict | None):
        raise check.refuse("metadata", given, f"an object, to which {', '.join(others)} can be added")
    return others | (given or {})


def _counts(by_field: Mapping[str, Any], delimiter: str) -> dict[str, int]:
    names = ("input_len", "output_len", "prefix_len", "priority", "hash_block_size")
    return {name: cells.whole_number(name, by_field[name], delimiter) for name in names if name in by_field}


def _request(
    by_field: Mapping[str, Any], counts: Mapping[str, int], metadata: object, options: _Options
) -> Request:
    fields: dict[str, Any] = {"output_len": options.output_len, **counts}
    if fields["output_len"] is None:
        raise ConfigError("it has no output_len; add one, or give an output_len for the whole file")
    prompt = by_field.get("prompt")
    if "prompt_token_ids" in by_field:
        prompt = cells.token_ids(by_field["prompt_token_ids"])
    if prompt is not None:  # its own length and prefixes are the true ones
        fields.pop("input_len", None)
    elif (hash_ids := cells.id_list("hash_ids", by_field.get("hash_ids", []), "whole numbers")) != []:
        fields = {"hash_ids": hash_ids, "hash_block_size": options.hash_block_size, **fields}
    prefix_id = str(by_field.get("prefix_id", "")).strip()
    return Request(prompt=prompt, prefix_id=prefix_id, metadata=metadata, **fields)


def _is_partly_hashed(request: Request) -> bool:
    """Whether a whole block has no id, which suggests that the block size is wrong."""
    if not (request.hash_ids and request.input_len and request.hash_block_size):
        return False
    return len(request.hash_ids) < request.input_len // request.hash_block_size
