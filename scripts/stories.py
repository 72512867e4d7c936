"""Makes the demo's training text: small stories from a grammar. A hero keeps its name, so memory pays."""

import random

HEROES = ["fox", "rabbit", "owl", "bear", "mouse", "otter", "badger", "robin", "frog", "hedgehog", "cat", "goat"]
NAMES = ["Pip", "Moss", "Bramble", "Clover", "Juniper", "Pebble", "Hazel", "Thistle", "Maple", "Fern", "Sorrel", "Reed"]
TRAITS = ["small", "brave", "clever", "gentle", "curious", "sleepy", "cheerful", "quiet", "proud", "kind"]
HOMES = [
    "at the edge of a dark forest",
    "beside a slow green river",
    "under an old oak tree",
    "on top of a windy hill",
    "in a village by the sea",
    "behind the miller's barn",
]
HABITS = [
    "watch the clouds drift by",
    "count the stars",
    "sing to the bees",
    "bake bread for the neighbours",
    "read old maps",
    "walk in the rain",
]
TIMES = ["One morning", "One cold night", "One day in spring", "One rainy afternoon", "Late one summer"]
THINGS = ["key", "lantern", "bell", "book", "drum", "kite", "basket", "scarf", "flute", "boat"]
LOOKS = ["golden", "red", "silver", "wooden", "blue", "tiny", "heavy", "shining"]
PLACES = ["meadow", "bridge", "cave", "orchard", "pond", "market", "tower", "garden"]
TROUBLES = [
    "The wind began to howl, and the path grew steep.",
    "The way was long, and the sun sank low.",
    "A thick fog rolled in, and it was hard to see.",
    "Snow began to fall, and the world went white.",
]
MORALS = [
    "a good friend is better than gold",
    "no road is long in good company",
    "it is never foolish to ask for help",
    "small steps can take you far",
]


def story(rng: random.Random) -> str:
    pick = rng.choice
    (hero, other), (name, friend) = rng.sample(HEROES, 2), rng.sample(NAMES, 2)
    thing, look, place, trait = pick(THINGS), pick(LOOKS), pick(PLACES), pick(TRAITS)
    opening = pick(
        [
            f"Once upon a time, there was a {trait} {hero} named {name}. {name} lived {pick(HOMES)}.",
            f"Once upon a time, a {trait} {hero} named {name} lived {pick(HOMES)}.",
            f"Long ago, {pick(HOMES)}, there lived a {trait} {hero} called {name}.",
            f"{name} was a {trait} {hero} who lived {pick(HOMES)}.",
            f"The {hero} was {trait}, and everyone called it {name}.",
        ]
    )
    meeting = f"Near the {place}, {name} met a {pick(TRAITS)} {other} named {friend}."
    lost = [
        f"{pick(TIMES)}, {name} could not find the {look} {thing}.",
        f"So the {hero} put on a warm coat and went out to look for it.",
        meeting,
        f'"Have you seen my {look} {thing}?" asked {name}.',
        pick([f'"No," said {friend}, "but I will help you look."', f'"I think so," said {friend}. "Follow me."']),
        pick(TROUBLES),
        f"At last they found the {thing} {pick(['under a stone', 'in the tall grass', 'high in a tree'])}.",
        f'"Thank you, {friend}!" cried {name}, and they walked home together.',
    ]
    found = [
        f"{pick(TIMES)}, {name} found a {look} {thing} lying on the path.",
        f'"Someone must be missing this," thought the {hero}, and set off to find the owner.',
        pick(TROUBLES),
        meeting,
        f"The {other} looked very sad.",
        f'"I have lost my {thing}," said {friend}.',
        f'"Is this it?" asked {name}, holding up the {look} {thing}.',
        f"{friend} laughed with joy, and they shared {pick(['a pot of tea', 'an apple pie', 'some warm soup'])}.",
    ]
    ending = pick(
        [
            f"From that day on, the {hero} and the {other} were the best of friends.",
            f"That night, {name} fell asleep with the moon shining through the window.",
        ]
    )
    habit, moral = f"Every day, {name} liked to {pick(HABITS)}.", f"And {name} never forgot that {pick(MORALS)}."
    return " ".join([opening, habit, *pick([lost, found]), ending, moral])
