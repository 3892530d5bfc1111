"""The texts of the `tool-agent` workload: the tools, the chat template, the tickets and what the tools return.

A reasoning model's template drops the reasoning of earlier replies, so a prompt never extends the turn before it. The
benchmark's model does not reason. The first two thirds of each sampled reply stand for reasoning, and are dropped.
"""

import json
import random

TURNS = 6

# It has no special token, since a trainer would take the one that closes a reply for an end token.
TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}{{ message.content[(message.content | length) * 2 // 3 :] | trim }}"
    "{% else %}{{ message.content }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### assistant\\nThinking:' }}{% endif %}"
)

_TOOLS = {
    "find_customer": (
        "Find a customer's account, with their address and their most recent orders.",
        {"email": "The address that the customer wrote from.", "name": "The full name, if there is no email."},
    ),
    "get_order": (
        "Read an order: its items, their prices, how it was paid for and its parcels.",
        {"order_id": "The number on the receipt."},
    ),
    "track_parcel": (
        "Ask the carrier where a parcel is and when it should arrive.",
        {"parcel_id": "The number that the order gives.", "carrier": "The name of the carrier."},
    ),
    "check_stock": (
        "Count the units of a product that a warehouse can ship today.",
        {"product": "The code of the product.", "warehouse": "The city of the warehouse."},
    ),
    "search_policy": (
        "Search the shop's rules on returns, refunds, warranties and delivery.",
        {"query": "A few words that describe the case."},
    ),
    "refund": (
        "Pay money back to the card that paid for an order. This cannot be undone.",
        {"order_id": "The order to refund.", "amount": "The sum in euros.", "reason": "One sentence for the record."},
    ),
    "replace_item": (
        "Send a new unit of an item that was lost or arrived broken, free of charge.",
        {"order_id": "The order that held the item.", "product": "The code of the product."},
    ),
    "escalate": (
        "Hand the ticket to a person, when the rules do not cover the case or the customer asks for it.",
        {"team": "One of billing, delivery and quality.", "summary": "What was found so far, and what is still open."},
    ),
    "reply": (
        "Write to the customer and close the ticket.",
        {"text": "A short and polite message that says what was done."},
    ),
}
_RULES = (
    "You are the support agent of an online shop. Settle each ticket with the tools below. Think first, then call "
    "one tool and read its result. Check the order and the shop's rules before you refund or replace anything."
)
_PRODUCTS = ["kettle", "lamp", "chair", "blanket", "clock", "mirror", "heater"]
_CITIES = ["Paris", "London", "Berlin", "Madrid", "Rome", "Vienna", "Dublin"]
_STATES = ["packed", "shipped", "delayed", "delivered", "returned", "lost"]


def system_prompt() -> str:
    """The schemas are in the text, as a template would put them, so that both trainers read the same tokens."""
    lines = [_RULES, "Tools:"]
    for name, (description, arguments) in _TOOLS.items():
        properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
        parameters = {"type": "object", "properties": properties, "required": list(arguments)}
        function = {"name": name, "description": description, "parameters": parameters}
        lines.append(json.dumps({"type": "function", "function": function}))
    return "\n".join(lines)


def ticket(position: int) -> str:
    chance = random.Random(position)
    return (
        f"I ordered a {chance.choice(_PRODUCTS)} {chance.randint(2, 9)} weeks ago, in order "
        f"{chance.randint(10_000, 99_999)}, and it has not reached me in {chance.choice(_CITIES)}. Please help."
    )


def observation(position: int, episode: int, turn: int) -> str:
    chance = random.Random(f"{position} {episode} {turn}")
    parcel = {"parcel": chance.randint(1000, 9999), "state": chance.choice(_STATES), "depot": chance.choice(_CITIES)}
    return json.dumps(parcel | {"days": chance.randint(1, 9)})
