"""Random request bodies for `object_path.PARSER`, with every lexical form that JSON allows."""

import json
import struct

from tests.support.object_path import PARSER

_STRINGS = [
    *["", " ", "a", "ad-12345", "12.0", "1e3", "NaN", "True", "a,b,,c,d", "x::y::z", "{[", "é"],
    *[
        'say "hi"',
        "back\\",
        "\b\f\n\r\t/",
        "\x00\x7f\x80\u07ff\u0800\uffff",
        "😀 e\u0301",
        "é" * 300,
    ],
]
_LITERALS = [
    "null",
    "true",
    "false",
    "NaN",
    "Infinity",
    "-Infinity",
    "-0",
    "-0.0",
    "0e0",
    "1e39",
    "1e999",
    "1E-400",
    "2.5E+3",
]
_CONTAINERS = ["[]", "{}", '{"a":[1,"]}"]}', "[[1],2]"]


class BodyGenerator:
    """`error_rate` is the probability of each opportunity for an invalid value or structure."""

    def __init__(self, rng, error_rate):
        self.rng, self.error_rate = rng, error_rate

    def make_v1_body(self):
        names = self._select_names()
        split, row_count = self.rng.randrange(len(names) + 1), self.rng.randrange(4)
        members = [("context", self._make_row(names[:split]) if split else "null")]
        if self.rng.random() < 0.5:
            rows = [self._make_row(names[split:]) for _ in range(row_count)]
            members.append(("rows", self._make_array(rows)))
        else:
            columns = [
                (name, self._make_array(self._make_values(name, row_count)))
                for name in names[split:]
            ]
            members.append(("columns", self._make_object(columns)))
        options = [("top_k", "3"), ("timeout_ms", "2.5e1"), ("top_k", "null")]
        return self._make_object(members + self.rng.sample(options, 1)).encode()

    def make_v2_body(self):
        rng, row_count, tensors = self.rng, self.rng.randrange(4), []
        for name in self._select_names():
            shape = [rng.choice([1, row_count])]
            values = self._make_values(name, shape[0])
            if rng.random() < 0.5:
                shape.append(rng.randrange(4) if name in ("tags", "vector") else 1)
                rows = [self._make_values(name, shape[1], nested=True) for _ in range(shape[0])]
                flat_values = [value for row in rows for value in row]
                values = rng.choice([flat_values, [self._make_array(row) for row in rows]])
            members = {
                "name": self._make_string(name),
                "shape": json.dumps(shape),
                "datatype": json.dumps(rng.choice(["BYTES", "FP32", "FP64"])),
                "data": self._make_array(values),
                "unused": rng.choice(_CONTAINERS),
            }
            tensors.append(self._make_object(list(members.items())))
        return self._make_object([("inputs", self._make_array(tensors)), ("id", '"NaN"')]).encode()

    def make_number(self):
        rng = self.rng
        digits = str(rng.randrange(10 ** rng.randint(1, 21)))
        point = rng.randint(1, len(digits))
        fraction = f"{digits[:point]}.{'0' * rng.randrange(3)}{digits[point:] or 0}"
        return rng.choice(["", "-"]) + rng.choice(
            [
                digits,
                str(2 ** rng.choice([24, 53, 63, 64]) + rng.randint(-1, 1)),
                fraction,
                f"{fraction}e{rng.randint(-30, 12)}",
                f"{rng.randrange(2**52, 2**53)}.5",  # a tie between two float64 values
                repr(struct.unpack("f", struct.pack("f", rng.random()))[0]),
            ]
        )

    def corrupt_body(self, body):
        offset = self.rng.randrange(len(body))
        insertion = bytes(self.rng.choices(b'{}[]",:\\ 0eN-.u\xff', k=self.rng.randrange(3)))
        return body[:offset] + insertion + body[offset + self.rng.randrange(3) :]

    def _draw_error(self):
        return self.rng.random() < self.error_rate

    def _select_names(self):
        names = [*PARSER.names.used[:2], *self.rng.sample([*PARSER.names.used[2:], "click"], 3)]
        return self.rng.sample(names, len(names))

    def _make_row(self, names):
        return self._make_object([(name, self._make_values(name, 1)[0]) for name in names])

    def _make_values(self, name, count, nested=False):
        return [self._make_value(name, nested) for _ in range(count)]

    def _make_value(self, name, nested):
        rng = self.rng
        if name == "click" or self._draw_error():
            return rng.choice([*_LITERALS, *_CONTAINERS, self.make_number(), '"\\""'])
        if name == "vector" and not nested:
            return rng.choice(["null", '"1,2"', self._make_array(self._make_values("price", 2))])
        if name in ("price", "vector"):
            return rng.choice([self.make_number(), self.make_number(), '"2.5"', "null", "NaN"])
        if name in PARSER.names.used[2:4] and not nested and rng.random() < 0.5:
            return self._make_array(self._make_values(name, rng.randrange(6), nested=True))
        texts = [self._make_string(text) for text in rng.sample(_STRINGS, 4)]
        integer = str(rng.randrange(-(10 ** rng.randint(1, 22)), 10 ** rng.randint(1, 22)))
        return rng.choice([*texts, integer, "0.1", "7.0", rng.choice(_LITERALS[:4])])

    def _make_string(self, text):
        if self.rng.random() < 0.2:
            units = struct.iter_unpack("<H", text.encode("utf-16-le"))
            escapes = (self.rng.choice(["\\u%04x", "\\u%04X"]) % unit for unit in units)
            return f'"{"".join(escapes)}"'
        encoded = json.dumps(text, ensure_ascii=self.rng.random() < 0.3)
        return encoded.replace("/", self.rng.choice(["/", "\\/"]))

    def _add_whitespace(self, text):
        return "".join(self.rng.choice(["", "", " ", "\n\t\r "]) + part for part in (text, ""))

    def _join_items(self, brackets, items):
        if self._draw_error():
            return self.rng.choice([*_LITERALS, *_CONTAINERS, '"text"'])
        if items and self._draw_error():
            items = self.rng.choice([items[1:], items + items[:1]])
        content = ",".join(map(self._add_whitespace, items))
        return self._add_whitespace(brackets[0] + self._add_whitespace(content) + brackets[1])

    def _make_array(self, items):
        return self._join_items("[]", items)

    def _make_object(self, members):
        members = self.rng.sample(members, len(members))
        if self._draw_error():
            members.append((self.rng.choice(["prise", "", "rows", "timeout_ms"]), "0"))
        items = [
            f"{self._add_whitespace(self._make_string(key))}:{self._add_whitespace(value)}"
            for key, value in members
        ]
        return self._join_items("{}", items)
