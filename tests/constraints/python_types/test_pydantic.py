"""Python types that are written as JSON: the mask, the checks and the value agree."""

from typing import Literal

import pytest
from outlines import types
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    NaiveDatetime,
    constr,
    create_model,
    field_validator,
)

from outlines_mlx import ConstraintError
from outlines_mlx.constraints.constraint import language_of, matches


class Person(BaseModel):
    name: str = ""


class Employee(Person):
    salary: int


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0
        return n


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def masks_admit(model, kind, text):
    return matches(language_of(model.compile(kind)).grammar, text.encode())


def value_of(model, kind, text):
    assert model.compile(kind).accepts(text)
    return language_of(model.compile(kind)).parse(text)


def test_a_union_gives_the_class_that_was_written(model):
    employee = '{"name": "Al", "salary": 5}'
    assert value_of(model, Person | Employee, employee) == Employee(name="Al", salary=5)
    both = value_of(model, list[Person | Employee], f'[{employee}, {{"name": "Bo"}}]')
    assert [type(each) for each in both] == [Employee, Person]


def test_a_model_inside_another_type_has_the_mask_that_it_has_alone(model):
    event, text = create_model("Event", at=NaiveDatetime), '{"at": "2024-02-29T10:00:00"}'
    assert value_of(model, list[event], f"[{text}]") == [value_of(model, event | None, text)]


def test_a_term_as_a_field_is_masked_in_full(model):
    address = create_model("Address", zip=types.Regex(r"\d{5}|none"))
    assert value_of(model, address, '{"zip": "12345"}').zip == "12345"
    assert not masks_admit(model, address, '{"zip": "at 12345"}')


def test_a_tagged_union_always_has_its_tag(model):
    home = create_model("Home", pet=(Cat | Dog, Field(discriminator="kind")))
    assert value_of(model, home, '{"pet": {"kind": "cat", "lives": 3}}').pet == Cat(lives=3)
    assert not masks_admit(model, home, '{"pet": {}}')
    assert not masks_admit(model, home, '{"pet": {"kind": "dog", "lives": 3}}')
    assert model.compile(home).checked_afterwards == ()


def test_keys_with_a_pattern_are_masked(model):
    flags = create_model("Flags", on=dict[constr(pattern="^[a-z]$"), bool])
    assert masks_admit(model, flags, '{"on": {"a": true}}')
    assert not masks_admit(model, flags, '{"on": {"A1": 0}}')


def test_validators_hold_wherever_their_model_stands(model):
    def halve(it: "Even"):
        raise NotImplementedError

    assert value_of(model, halve, '{"it": {"n": 2}}') == {"it": {"n": 2}}
    assert not model.compile(halve).accepts('{"it": {"n": 3}}')
    with pytest.raises(ConstraintError, match="validators cannot be enforced"):
        model.compile(tuple[types.digit, Even])


def test_an_alias_that_no_key_reaches_is_refused(model):
    deep = AliasPath("x", 0)
    with pytest.raises(ConstraintError, match="alias path"):
        model.compile(create_model("Deep", a=(bool, Field(False, validation_alias=deep))))
    either = create_model("Either", a=(bool, Field(validation_alias=AliasChoices(deep, "b"))))
    assert value_of(model, either, '{"b": true}').a is True
