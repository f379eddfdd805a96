"""Prompts from a small grammar, in about equal parts mathematics, code and prose."""

import random
import re
from collections.abc import Iterable

# A token that is a whole noun. Tokenizers mark the start of a word with U+0120 or U+2581.
NOUN_PATTERN = re.compile(
    r"[\u0120\u2581]([a-z]{3,}(?:tion|ment|ity|ism|ogy|[ae]nce|ship|ure|ics|ers|ies))"
)
# The alternatives of each symbol, separated by "|". `noun` and `number` are added at run time.
GRAMMAR = dict(
    prompt="{problem} {method}|{request} {language} function that {task}.{extra}|{prose}{style}",
    problem="{name} has {number} {items} and buys {number} more. How many are there now?"
    "|{name} shares {number} {items} among {number} friends. How many does each get?"
    "|A shop sells {items} for ${number} each. What do {number} of them cost?"
    "|A train covers {number} miles in {number} minutes. What is its average speed?"
    "|A ${number} coat is reduced by {number}%. What does {name} pay?"
    "|Solve {number}x + {number} = {number} for x."
    "|Find the {measure} of a rectangle with sides of {number} and {number}."
    "|What is the {statistic} of {number}, {number}, {number} and {number}?"
    "|Find the derivative of {number}x^2 + {number}x."
    "|A bag has {number} red and {number} blue {items}. What is the probability of a red one?",
    method="Think step by step.|Show your work.|Explain your reasoning.|Then check the result.",
    name="Alice|Omar|Priya|Chen|Maria|Tom|Yuki|Sam|Fatima|Ivan|Grace|Diego",
    items="apples|books|marbles|pencils|tickets|stamps|cookies|chairs|balloons|coins",
    measure="area|perimeter|diagonal",
    statistic="mean|median|sum|product|range|variance|greatest common divisor",
    request="Write a|Implement a|I need a|Show me a|Please create a",
    language="Python|Python|Python|JavaScript|Java|C++|Go|Rust",
    task="{action} {data}|{action} {data} and then {action} it|manages a table of {noun}",
    action="sorts|reverses|validates|prints|searches|copies|serializes|shuffles|splits"
    "|removes duplicates from|finds the largest element of|counts the elements of",
    data="a list of integers|a string|a linked list|a binary tree|a matrix|a dictionary"
    "|a CSV file|a JSON object|a queue|a graph|a list of dates|the words of a sentence",
    extra="| Add comments.| Include tests.| Handle invalid input.| Explain its complexity.",
    prose="Explain the concept of {noun}.|How are {noun} and {noun} related?"
    "|Write a short story about {name} and {noun}.|Write an email to {name} about {noun}."
    "|List five facts about {noun}.|What are the advantages and disadvantages of {noun}?"
    "|Describe the history of {noun}.|Give me advice on {noun}."
    "|Outline a lesson on {noun}.|Why should we care about {noun}?",
    style="| Give examples.| Use simple words.| Be detailed.| Use a formal tone.",
)


def make_prompts(vocabulary: Iterable[str], count: int, seed: int) -> list[str]:
    """Return `count` distinct prompts in random order, whose topics are nouns of `vocabulary`."""
    nouns = sorted(match[1] for token in vocabulary if (match := NOUN_PATTERN.fullmatch(token)))
    if not nouns:
        raise ValueError("target: expected a tokenizer with English nouns as tokens, got none")
    rules = {symbol: alternatives.split("|") for symbol, alternatives in GRAMMAR.items()}
    rules |= dict(noun=nouns, number=[str(number) for number in range(2, 100)])
    generator = random.Random(seed)

    def expand_symbol(symbol: str) -> str:
        alternative = generator.choice(rules[symbol])
        return re.sub(r"\{(\w+)\}", lambda match: expand_symbol(match[1]), alternative)

    unique_prompts: set[str] = set()
    while len(unique_prompts) < count:
        unique_prompts.add(expand_symbol("prompt"))
    return generator.sample(sorted(unique_prompts), count)
