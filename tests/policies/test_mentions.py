"""The numbers, dates and times that a text offers."""

from decimal import Decimal

import pytest

from outlines_mlx.policies.extract import dates
from outlines_mlx.policies.extract.numbers import numbers


def likely(text, mentions):
    """What each mention most likely means, and how likely, by its words."""
    return {
        text[slice(*it.span)]: max(it.readings.items(), key=lambda it: it[1]) for it in mentions
    }


@pytest.mark.parametrize(
    ("text", "words", "value", "certainty"),
    [
        ("Total RM2.10", "2.10", "2.10", 1),
        ("Summe 1.250,50 €", "1.250,50", "1250.50", 1),
        ("1 250,50 €", "1 250,50", "1250.50", 1),
        ("CHF 1'250.50", "1'250.50", "1250.50", 1),
        ("Rs 1,25,000", "1,25,000", "125000", 1),
        ("1.250 Stück zu 3,20", "1.250", "1250", 1),
        ("1,250 kg zu 3,20", "1,250", "1.25", 1),
        ("1.250 kg at 3.20", "1.250", "1.25", 1),
        ("1.250 kg", "1.250", "1.25", 0.55),
        ("1,250 units", "1,250", "1250", 0.95),
        ("Refund -$5.00", "-$5.00", "-5", 1),
        ("Net loss (1,200.00)", "(1,200.00)", "-1200", 0.8),
        ("ten dollars ($10.00) a day", "10.00", "10", 1),
        ("Change 20.00-", "20.00-", "-20", 1),
        ("within five (5) days", "5", "5", 1),
        ("pages 3-5", "5", "5", 1),
        ("raised $2.5 million", "2.5 million", "2500000", 1),
        ("Twenty-four months", "Twenty-four", "24", 1),
    ],
)
def test_numbers(text, words, value, certainty):
    assert likely(text, numbers(text))[words] == (Decimal(value), pytest.approx(certainty))


@pytest.mark.parametrize(
    ("text", "words", "value", "certainty"),
    [
        ("on 12-03-2018", "12-03-2018", "2018-03-12", 0.5),
        ("12-03-2018 to 25-03-2018", "12-03-2018", "2018-03-12", 1),
        ("12/03/2018 to 12/25/2018", "12/03/2018", "2018-12-03", 1),
        ("12/03/2018, that is December 3, 2018", "12/03/2018", "2018-12-03", 1),
        ("12/03/2018, 25/03/2018, 03/25/2018", "12/03/2018", "2018-03-12", 0.5),
        ("04/04/2018", "04/04/2018", "2018-04-04", 1),
        ("19/01/17 10:48", "19/01/17", "2017-01-19", 1),
        ("this 20th day of May, 2014", "20th day of May, 2014", "2014-05-20", 1),
        ("19 MAR 2018 18:23", "19 MAR 2018", "2018-03-19", 1),
        ("05-Jan-19", "05-Jan-19", "2019-01-05", 1),
        ("Sept. 3rd,\n2021", "Sept. 3rd,\n2021", "2021-09-03", 1),
        ("am 3. März 2024", "3. März 2024", "2024-03-03", 1),
        ("5 de marzo de 2024", "5 de marzo de 2024", "2024-03-05", 1),
        ("2024年3月5日に", "2024年3月5日", "2024-03-05", 1),
        ("Sent 1 Feb 2024, due on March 3rd.", "March 3rd", "2024-03-03", 0.5),
        ("2024-03-05T10:00", "2024-03-05", "2024-03-05", 1),
    ],
)
def test_dates(text, words, value, certainty):
    assert likely(text, dates.dates(text, None))[words] == (value, certainty)


def test_day_first_decides_only_what_is_in_doubt():
    text = "12-03-2018 and 25-03-2018"
    assert [it.readings for it in dates.dates(text, False)] == [
        {"2018-12-03": 1},
        {"2018-03-25": 1},
    ]


def test_what_is_no_date():
    assert not dates.dates("31/02/2018, 10.1.10.20, 12 eggs 2018, March 3, 03-4021-0276", None)


@pytest.mark.parametrize(
    ("text", "value", "certainty"),
    [
        ("3 May 2024 at 2:30 pm", "2024-05-03T14:30:00", 1),
        ("12 a.m. on 3 May 2024", "2024-05-03T00:00:00", 1),
        ("2024-05-03T14:30:05+02:00", "2024-05-03T14:30:05+02:00", 1),
        ("2024-05-03 14:30 UTC", "2024-05-03T14:30:00+00:00", 1),
        ("3 May 2024 09:00-10:00", "2024-05-03T09:00:00", 1),
        ("3 May 2024", "2024-05-03T00:00:00", 0.5),
    ],
)
def test_dates_with_times(text, value, certainty):
    assert [it.readings for it in dates.date_times(text, None)] == [{value: certainty}]
