"""The JSON Schema of results.json, generated from the record's own types."""

import json

from trainmatrix.record import Record

# Keys that have defaults in the code, and that every results.json is promised to hold.
_ALWAYS = {"Record": ["format"], "CellResult": ["reason", "seconds", "checks"], "Check": ["message", "seconds"]}


def render() -> str:
    schema = Record.model_json_schema()
    for name, keys in _ALWAYS.items():
        (schema if name == "Record" else schema["$defs"][name])["required"] += keys
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "trainmatrix results.json"}
    # The header's keys come first, and its title replaces pydantic's.
    return json.dumps(header | schema | header, indent=2) + "\n"
