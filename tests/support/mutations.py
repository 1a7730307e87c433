"""Damaged copies of files. All choices come from one `Random`."""

import contextlib
import json
import zlib
from random import Random, SystemRandom

SEAL = b'{"__metadata__":{"pullback.crc32": "'
ODD_NUMBERS = [0, 1, -1, 2**31, 2**32, 2**39, 2**63 - 1, 2**63, 2**64, -(2**63), 10**30, 10**400]
ODD_VALUES = [None, True, False, 0.5, 1e308, float("nan"), [], {}, [[]], [None], {"a": 1}]
ODD_TEXTS = ["", "a", "1", "\0", "\ud800", "é😀", "%s%n", "\x1b[2J", "__name__", "x" * 2000]
# What `json.dumps` cannot write stands as a word until the end.
SPELLINGS = {
    '"DEEP LIST"': "[" * 20_000 + "]" * 20_000,
    '"DEEP OBJECT"': '{"a":' * 300 + "0" + "}" * 300,
    '"DEEP SIZE"': '["+", 1, ' * 300 + "0" + "]" * 300,
    '"WIDE SIZE"': json.dumps(["*", *(["+", f"n{i}", 1] for i in range(40))]),
    '"LONG NUMBER"': "9" * 5000,
    '"LEADING ZERO"': "08",
}


def choices_for(request, quick):
    """Each trial's seed and `Random`: `quick` fixed ones, or as many new ones as were asked for."""
    asked = request.config.getoption("--mutations")
    first = SystemRandom().randrange(1 << 30) if asked else 0
    return ((seed, Random(seed)) for seed in range(first, first + (asked or quick)))


def with_bytes_changed(content, random):
    at = random.choice([random.randrange(len(content))] * 3 + [random.randrange(48)])
    before, after, count = content[:at], content[at:], random.choice([1, 1, 2, 8, 50])
    flipped = bytes([after[0] ^ 1 << random.randrange(8)])
    return random.choice(
        [
            before,
            before + flipped + after[1:],
            before + flipped + after[1:],
            before + random.choice([random.randbytes(count), b"\xff" * count]) + after[count:],
            before + after[count:],
            before + after[:count] + after,
            before + random.choice(b' {}[]",:\\u019-.e').to_bytes() + after,
            content + bytes(count),
        ]
    )


class _Twin(str):
    """A key that an object can have beside its equal."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _places(tree, label=None):
    """Each value's container and key, and a label that values of the same meaning share."""
    for key in range(len(tree)) if isinstance(tree, list) else tree:
        own = f"{label}[]" if isinstance(tree, list) else key
        yield tree, key, own
        if isinstance(tree[key], list | dict):
            yield from _places(tree[key], own)


def _nudged(x, random):
    if isinstance(x, bool):
        return not x
    if isinstance(x, int | float):
        return random.choice([x + 1, x - 1, x + 8, x - 8, -x, x + 2**32, x + 2**64, str(x), 0])
    if isinstance(x, str) and x.startswith('{"'):  # a privacy ledger
        with contextlib.suppress(ValueError, RecursionError):
            return with_fields_changed(x, random)
    if isinstance(x, str):
        return random.choice([x[:-1], x.upper(), x + " ", x + "\0"])
    if isinstance(x, list):
        return random.choice([x[::-1], x * 2, x[:1] * 40, [*x, 1], dict(enumerate(x))])
    return dict(random.sample(list(x.items()), len(x))) if x else 0


def with_fields_changed(text, random):
    """JSON in which values are missing, odd, nearly right, doubled, or taken from a neighbour."""
    root = [json.loads(text)]
    for _ in range(random.choice([1, 1, 3])):
        places = list(_places(root))
        parent, key, label = random.choice(places)
        other, other_key, _ = random.choice([x for x in places if x[2] == label])
        own, theirs = json.loads(json.dumps([parent[key], other[other_key]]))
        match random.choice(["odd", "odd", "nudge", "nudge", "drop", "twice", "copy", "swap"]):
            case "odd":
                spelled = [word.strip('"') for word in SPELLINGS]
                kind = random.choice([ODD_NUMBERS, ODD_VALUES, ODD_TEXTS, spelled, [[own]]])
                parent[key] = json.loads(json.dumps(random.choice(kind)))
            case "nudge":
                parent[key] = _nudged(own, random)
            case "drop" if parent is not root:
                del parent[key]
            case "twice" if isinstance(parent, dict):
                parent[_Twin(key)] = random.choice([own, theirs])
            case "twice":
                parent.insert(key, own)
            case "copy":
                parent[key] = theirs
            case "swap":
                parent[key], other[other_key] = theirs, own
    text = json.dumps(root[0], separators=(",", ":"))
    for word, spelling in SPELLINGS.items():
        text = text.replace(word, spelling)
    return text


def header_and_data(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], content[end:]


def safetensors_file(header, data):
    return len(header).to_bytes(8, "little") + header + data


def damaged_weights(content, random):
    """From a safetensors file without metadata. Some get a checksum that fits the damage."""

    def sealed(content):
        header, data = header_and_data(content)
        rest = b'"},' + header[1:]
        return safetensors_file(SEAL + b"%08x" % zlib.crc32(rest + data) + rest, data)

    header, data = header_and_data(content)
    match random.choice(["fields", "fields", "fields", "header", "file", "sealed file"]):
        case "fields":
            header = with_fields_changed(header, random).encode()
        case "header":
            header = with_bytes_changed(header, random)
        case "file":
            return with_bytes_changed(content, random)
        case "sealed file":
            return with_bytes_changed(sealed(content), random)
    changed = safetensors_file(header, data)
    return random.choice([changed, sealed(changed)])
