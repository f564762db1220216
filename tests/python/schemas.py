"""Twenty JSON schemas, which between them use every keyword that the docs list."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


TEXT = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
FLAG = {"type": "boolean"}

SCHEMAS = {
    "person": record(name={"type": "string"}, age=SMALL),
    "verdict": {"enum": ["yes", "no", "peut-être", "不知道", 7, None]},
    "constant": record(kind={"const": {"a": [1, "🙂"]}}, ok=FLAG),
    "temperature": {"type": "number", "exclusiveMinimum": -40.5, "exclusiveMaximum": 50},
    "even year": {"type": "integer", "minimum": 1900, "maximum": 2100, "multipleOf": 2},
    "word": {"type": "string", "minLength": 3, "maxLength": 8},
    "licence plate": record(plate={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "date": record(day={"type": "string", "format": "date"}),
    "address": record(host={"type": "string", "format": "ipv4"}),
    "identifier": {"type": "string", "format": "uuid"},
    "short list": {"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3},
    "triple": {"type": "array", "prefixItems": [TEXT, SMALL, FLAG], "items": False, "minItems": 3},
    "matrix": {
        "type": "array",
        "items": {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 2},
        "maxItems": 2,
    },
    "optional fields": record(a=SMALL, b=TEXT, c={"type": ["boolean", "null"]})
    | {"required": ["c"]},
    "map": {"type": "object", "additionalProperties": SMALL, "maxProperties": 2},
    "keys by pattern": {
        "type": "object",
        "patternProperties": {"^x_[a-c]$": FLAG},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "either": {"anyOf": [record(error=TEXT), {"type": "array", "items": FLAG, "maxItems": 2}]},
    "tagged": {
        "oneOf": [record(shape={"const": "disc"}, r=SMALL), record(shape={"const": "box"}, w=SMALL)]
    },
    "both": {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    "linked list": {
        "$defs": {
            "node": record(v=SMALL, next={"anyOf": [{"$ref": "#/$defs/node"}, {"const": None}]})
        },
        "$ref": "#/$defs/node",
    },
}
