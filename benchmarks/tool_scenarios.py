"""The tools and the requests of `tool_loops.py`. Each half has tools of its own."""

import json
from typing import NamedTuple

WEATHER = {"Paris": 21, "Oslo": 4, "Lima": 17, "Cairo": 33, "Tokyo": 12, "Madrid": 28, "Perth": 26}
ORDERS = {"Dana": "A417", "Omar": "B902", "Mei": "C655", "Ravi": "D238"}
PLACES = {"A417": "Oslo", "B902": "Lima", "C655": "Cairo", "D238": "Perth"}


def get_weather(city):
    """Get the current weather in a city."""
    if city == "Dublin":
        return "Error: the weather service timed out."
    if city not in WEATHER:
        return f"Error: unknown city {city}."
    return json.dumps({"temperature": WEATHER[city], "unit": "celsius"})


def find_order(customer):
    """Get the id of a customer's order."""
    return json.dumps(
        {"order_id": ORDERS[customer]} if customer in ORDERS else {"error": "not found"}
    )


def track_order(order_id):
    """Get the location of an order."""
    if order_id not in PLACES:
        return "Error: no such order."
    return f"The parcel is in {PLACES[order_id]}."


BOOKS = {"Dune": "K204", "Emma": "M731", "Dracula": "P559", "Beloved": "T186"}
BRANCHES = {"K204": "Leeds", "M731": "Bristol", "P559": "York", "T186": "Derby"}
PHONES = {"Leeds": "555-0142", "Bristol": "555-0177", "York": "555-0119", "Derby": "555-0163"}


def search_catalogue(title):
    """Find a book's id by its title."""
    return json.dumps({"book_id": BOOKS[title]} if title in BOOKS else {"error": "no match"})


def locate_book(book_id):
    """Tell which library branch holds the book with this id."""
    if book_id not in BRANCHES:
        return f"Error: {book_id} is not a known id."
    return json.dumps({"branch": BRANCHES[book_id]})


def branch_phone(branch):
    """Get the phone number of a library branch."""
    if branch == "Hull":
        return "Error: the directory is unavailable."
    return PHONES.get(branch, "Error: there is no such branch.")


class Scenario(NamedTuple):
    kind: str
    question: str
    # Each as "name:argument".
    calls: tuple[str, ...]
    # Regexes, all of which the answer must have.
    facts: tuple[str, ...]


def scenario(kind, question, calls, *facts):
    return Scenario(kind, question, tuple(calls.split()), facts)


KINDS = NONE, ONE, TWO, FAILS = "no call", "one call", "two calls", "a tool fails"
# It has to say that the lookup failed. "It is not raining" does not.
FAILED = (
    r"error|unable|unknown|unavailable|invalid|timed out|fail|does(n't| not) have"
    r"|\bno (such|match|order|customer|record|information|branch|book)"
    r"|(not|n't)( \w+){0,3} (find|found|exist|known|valid|available|catalogue|locate)"
)
# A model that says this has not answered, whatever else it says.
REFUSAL = r"as an AI|have (the )?(ability|capabilit|access)|can't assist"
TUNING = [
    scenario(NONE, "Hi there!", "", r"hello|\bhi\b|(help|assist) you"),
    scenario(NONE, "What is the capital of Italy?", "", "Rome"),
    scenario(NONE, "What is 6 times 7?", "", "42"),
    scenario(ONE, "How warm is it in Paris?", "get_weather:Paris", "21"),
    scenario(ONE, "Where is order B902?", "track_order:B902", "Lima"),
    scenario(ONE, "What is the id of Mei's order?", "find_order:Mei", "C655"),
    scenario(TWO, "Where is Dana's order now?", "find_order:Dana track_order:A417", "Oslo"),
    scenario(
        TWO,
        "Track order C655, then tell me the weather in that city.",
        "track_order:C655 get_weather:Cairo",
        "33",
    ),
    scenario(
        TWO,
        "What is the temperature in Oslo and in Tokyo?",
        "get_weather:Oslo get_weather:Tokyo",
        r"\b4\b",
        "12",
    ),
    scenario(FAILS, "What is the weather in Atlantis?", "get_weather:Atlantis", FAILED),
    scenario(FAILS, "Please track order Z100.", "track_order:Z100", FAILED),
    scenario(FAILS, "Find the order of the customer Hugo.", "find_order:Hugo", FAILED),
    scenario(NONE, "Thanks, that is all for today.", "", "welcome|glad|day|bye|help|assist"),
    scenario(NONE, "Who wrote Hamlet?", "", "Shakespeare"),
    scenario(NONE, "How do you say cat in Spanish?", "", "gato"),
    scenario(ONE, "Is it hot in Madrid right now?", "get_weather:Madrid", "28"),
    scenario(ONE, "My parcel D238 is late. Where is it?", "track_order:D238", "Perth"),
    scenario(ONE, "Look up the order number for Omar.", "find_order:Omar", "B902"),
    scenario(
        TWO,
        "Find Ravi's order and tell me its location.",
        "find_order:Ravi track_order:D238",
        "Perth",
    ),
    scenario(
        TWO,
        "How warm is it where order B902 is?",
        "track_order:B902 get_weather:Lima",
        "17",
    ),
    scenario(
        TWO,
        "Give me the order ids of Dana and Mei.",
        "find_order:Dana find_order:Mei",
        "A417",
        "C655",
    ),
    scenario(FAILS, "Is it raining in Dublin?", "get_weather:Dublin", FAILED),
    scenario(FAILS, "Where has order X555 got to?", "track_order:X555", FAILED),
    scenario(FAILS, "Which order id does Ingrid have?", "find_order:Ingrid", FAILED),
]
HELD_OUT = [
    scenario(NONE, "Good morning!", "", r"morning|hello|(help|assist) you"),
    scenario(NONE, "Which planet is closest to the Sun?", "", "Mercury"),
    scenario(NONE, "What is 15 plus 9?", "", "24"),
    scenario(NONE, "Give me a word that means the opposite of cold.", "", "hot|warm"),
    scenario(NONE, "How many days are there in a week?", "", "7|seven"),
    scenario(NONE, "Great, thank you very much.", "", "welcome|glad|pleasure|(help|assist)"),
    scenario(ONE, "What is the id of Dune?", "search_catalogue:Dune", "K204"),
    scenario(ONE, "Look Emma up in the catalogue.", "search_catalogue:Emma", "M731"),
    scenario(ONE, "Which branch has book P559?", "locate_book:P559", "York"),
    scenario(ONE, "I reserved T186. Where do I pick it up?", "locate_book:T186", "Derby"),
    scenario(ONE, "What is the phone number of the Leeds branch?", "branch_phone:Leeds", "0142"),
    scenario(ONE, "I need to ring the library in Bristol.", "branch_phone:Bristol", "0177"),
    scenario(TWO, "Which branch has Dracula?", "search_catalogue:Dracula locate_book:P559", "York"),
    scenario(
        TWO,
        "Find the id of Beloved, then tell me which branch holds it.",
        "search_catalogue:Beloved locate_book:T186",
        "Derby",
    ),
    scenario(
        TWO,
        "Locate book K204 and get me the phone number of that branch.",
        "locate_book:K204 branch_phone:Leeds",
        "0142",
    ),
    scenario(
        TWO,
        "What number do I ring for the branch that holds M731?",
        "locate_book:M731 branch_phone:Bristol",
        "0177",
    ),
    scenario(
        TWO,
        "I need the phone numbers for York and Derby.",
        "branch_phone:York branch_phone:Derby",
        "0119",
        "0163",
    ),
    scenario(
        TWO,
        "Where are books K204 and M731?",
        "locate_book:K204 locate_book:M731",
        "Leeds",
        "Bristol",
    ),
    scenario(FAILS, "Is Ulysses in the catalogue?", "search_catalogue:Ulysses", FAILED),
    scenario(FAILS, "Get me the id of Rebecca.", "search_catalogue:Rebecca", FAILED),
    scenario(FAILS, "Which branch holds Q900?", "locate_book:Q900", FAILED),
    scenario(FAILS, "Locate the book with the id W313.", "locate_book:W313", FAILED),
    scenario(FAILS, "What is the number of the Hull branch?", "branch_phone:Hull", FAILED),
    scenario(FAILS, "How do I phone the branch in Exeter?", "branch_phone:Exeter", FAILED),
]


def definition(function):
    (name,) = function.__code__.co_varnames
    parameters = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    about = {"name": function.__name__, "description": function.__doc__, "parameters": parameters}
    return {"type": "function", "function": about}


SHOP = (get_weather, find_order, track_order)
LIBRARY = (search_catalogue, locate_book, branch_phone)
FUNCTIONS = {each.__name__: each for each in (*SHOP, *LIBRARY)}
HALVES = {"tuning": TUNING, "held-out": HELD_OUT}
TOOLS = {"tuning": list(map(definition, SHOP)), "held-out": list(map(definition, LIBRARY))}
