"""Inputs and outputs of `tpullm run-batch`."""

import json

PLAIN = [{"prompt": f"café {i}", "max_tokens": 3 + i % 4} for i in range(6)]


def openai(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": body}


def text_of(lines):
    return "".join(
        (line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)) + "\n" for line in lines
    )


def results(path):
    records = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda r: r["tpullm"]["line"])
    for record in records:
        (record["response"]["body"] or {}).pop("created", None)
    return records
