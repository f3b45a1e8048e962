"""Why an answer or a row is held back: the values of `reason`."""

CUT_SHORT = "cut short"
UNFAMILIAR = "unfamiliar"
TOO_LONG = "too long"
UNCERTIFIED = "uncertified"
UNSURE = "unsure"
MAY_MISS = "may miss a label"
# Only in a report, of a key or an item that the right record has and the result lacks.
LEFT_OUT = "left out"
