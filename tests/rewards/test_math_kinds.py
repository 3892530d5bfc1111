"""Each row is a reply, a target that it meets, and one that it must not be taken for. Either may be None."""

import random
from fractions import Fraction

import pytest

from rollwright.rewards import math_match

KINDS = {
    "unicode": [
        ("The answer is 4π square units.", r"4\pi", "4"),
        ("2½ hours", "2.5", "2"),
        (r"\boxed{60°}", r"60^\circ", r"6^\circ"),
        ("Answer: 2√3", r"2\sqrt{3}", "2"),
        ("Answer: √(x+1)/2", r"\frac{\sqrt{x+1}}{2}", r"\sqrt{x}+\frac12"),
        ("Answer: 2³ apples", "8", "23"),
        ("Answer: 3 \N{MULTIPLICATION SIGN} 10⁻⁴", "0.0003", "3"),
        ("Answer: ∛27", "3", "27"),
        ("Answer: ¾", r"\frac34", "3"),
        ("Answer: \N{FULLWIDTH DIGIT FOUR}\N{FULLWIDTH DIGIT TWO}", "42", "4"),
        ("Answer: (\N{MINUS SIGN}∞, 2] \N{UNION} (3, ∞)", r"(-\infty,2]\cup(3,\infty)", r"(-\infty,2)\cup(3,\infty)"),
        ("Answer: 1 ± √2", r"1+\sqrt2, 1-\sqrt2", r"1+\sqrt2"),
        ("So the area is 9π.", r"9\pi", "9"),
        ("The side must then be 5√2 cm long.", r"5\sqrt{2}", "5"),
        ("Answer: 2θ", r"2\theta", "2"),
    ],
    "plain text": [
        ("Answer: 2*sqrt(3)", r"\sqrt{12}", "2"),
        ("Answer: 2^10", "1024", "0"),
        ("Answer: 2**10", "1024", "210"),
        ("Answer: 3pi/4", r"\frac{3\pi}{4}", "3/4"),
        ("The answer is 4 pi.", r"4\pi", "4"),
        ("Answer: 1.5e-3", "0.0015", "1.5"),
        ("Answer: 6.02 x 10^23", r"6.02\times10^{23}", "6.02"),
        ("Answer: 2.5 million people", "2500000", "2.5"),
        ("The answer is negative 5.", "-5", "5"),
        ("The answer is the square root of 2.", r"\sqrt2", "2"),
        ("Answer: seven", "7", "6"),
        ("Answer: 5th", "5", "4"),
        ("Answer: 5!", "5", None),
        (r"\boxed{5!}", "120", "5"),
        ("Answer: 5 factorial", None, "5"),
        ("Answer: 5 squared", None, "5"),
        ("Answer: 2 and a half hours", None, "2"),
        ("Answer: 2 thirds", None, "2"),
        ("Answer: 3 out of 4", "3/4", "3"),
        ("Answer: New York City", "new york city", "York"),
        (r"\boxed{\frac{1}{2} mgh}", r"\frac{ghm}{2}", "1/2"),
        (r"\boxed{4abcd}", "4 a b c d", "4"),
        (r"\boxed{\sqrt[3]{-8}}", "-2", "2"),
        (r"\boxed{\sqrt{2} \approx 1.41}", r"\sqrt2", "1.4"),
        ("Answer: 5 DVDs", "5", "6"),
        ("Answer: 5k", None, "5"),
    ],
    "units": [
        ("Answer: 12 eV", "12", "12 keV"),
        (r"\boxed{5 \text{ cm}}", "5 centimetres", r"5\text{ m}"),
        (r"\boxed{9.8\,\mathrm{m/s^2}}", "9.8", "9.8 km"),
        ("Answer: 9.8 m/s²", "9.8", "2"),
        ("Answer: 60 km/h", "60", "60 m/s"),
        ("Answer: 20 cm²", "20 square centimeters", r"20\text{ cm}^3"),
        ("Answer: 12 m", "12", "12 cm"),
        ("Answer: 5cm", r"$5 \mathrm{~cm}$", "5 kg"),
        (r"\boxed{36\sqrt{7}}", r"$36\sqrt{7}cm^{3}$", "36"),
        (r"\boxed{3\,\mu\text{m}}", "3", "3 mm"),
        (r"\boxed{25^\circ\text{C}}", "25", "25°F"),
        ("Answer: $15/hour", "15", "1"),
        ("Answer: 3 hours", "3", "3 minutes"),
        ("Answer: 4:30 p.m.", r"4:30 \text{ PM}", "4:30 am"),
        ("Answer: 2 hours 30 minutes", None, "2"),
        ("In all it takes her 2 hours 30 minutes.", None, "30"),
        (r"\boxed{2}", None, "$2 m$"),
        (r"\boxed{2 m}", "2m", "2s"),
        (r"\boxed{2mg}", "2gm", "2"),
        (r"\boxed{2\mathrm{e}}", "2e", "2"),
        (r"\boxed{3\mathrm{i}}", "3i", "3"),
    ],
    "mixed numbers and decimals": [
        ("Answer: 1 4/5", r"1\frac{4}{5}", "4/5"),
        (r"\boxed{-1\frac12}", "-1.5", "-0.5"),
        ("She needs about 3 1/4 cups of it.", "13/4", "1/4"),
        ("Answer: 2 and 1/2", "2.5", "2"),
        (r"\boxed{33\frac{1}{3}\%}", "1/3", "11"),
        (r"\boxed{2\frac{\pi}{3}}", r"\frac{2\pi}{3}", r"2+\frac{\pi}{3}"),
        (r"\boxed{2(3)}", "6", "5"),
        (r"\boxed{3\binom{4}{2}}", "18", "9"),
        (r"\boxed{0.1\overline{6}}", "1/6", "0.16"),
        (r"\boxed{2^{1009}+1}", r"1+2\cdot2^{1008}", "2^{1009}"),
        (r"\boxed{\frac{70}{9} \approx 7.78}", "7.78", "7.77"),
        ("Answer: 2,74", "2.74", "274"),
    ],
    "bases": [
        (r"\boxed{52_9}", "52_{9}", "52_8"),
        (r"\boxed{52}", "52_8", "53_8"),
        ("Answer: 1011₂", "1011_2", "1011_3"),
        ("Answer: 52 (base 9)", "52_9", "52_8"),
        (r"\boxed{1A_{16}}", "1A_{16}", "1A_{12}"),
        (r"\boxed{52_9}", None, "52"),
        (r"\boxed{12_3, 21_3}", "21_3, 12_3", "12_4, 21_4"),
    ],
    "equations": [
        (r"\boxed{0}", "x = 0", "x + xy = 0"),
        (r"\boxed{6}", "AB = 6", "xy = 6"),
        (r"\boxed{1}", "f(2) = 1", "x^2 + y^2 = 1"),
        (r"\boxed{x + xy = 0}", "-x(1+y) = 0", "0"),
        (r"\boxed{2x + z = 1}", "z = 1 - 2x", "1"),
        (r"\boxed{y = 2x + 3}", "2x - y + 3 = 0", "y = 2x - 3"),
        (r"\boxed{m + n = 42}", "42", "41"),
        (r"\boxed{x = 1}", "1", "y = 1"),
        (r"\boxed{f(n) = n + 1}", "f(x)=1+x", "g(n) = n + 1"),
        (r"\boxed{y = 2, x = 1}", "x = 1, y = 2", "x = 2, y = 1"),
        (r"\boxed{(1, 2)}", "x = 1, y = 2", "x = 2, y = 1"),
        (r"\boxed{R + r}", "r + R", "2r"),
        (r"\boxed{\gamma + 1}", r"1 + \gamma", "1"),
        (r"\boxed{ad + de}", "d(a + e)", "ad"),
        (r"\boxed{|x|}", r"\sqrt{x^2}", "x"),
        (r"\boxed{(1+i)^2}", "2i", "2"),
        (r"\boxed{\sin 30^\circ}", "1/2", r"\sin 30"),
        (r"\boxed{\frac{1}{0}}", None, r"\frac{2}{0}"),
    ],
    "ranges, tuples and matrices": [
        (r"\boxed{x \geqslant 2}", r"[2,+\infty)", r"(2,\infty)"),
        (r"\boxed{[-2, 1)}", r"\{x|-2\leq x < 1\}", r"\{x|-2 < x < 1\}"),
        (r"\boxed{x < 1 \text{ or } x > 2}", r"(-\infty,1)\cup(2,\infty)", "x > 2"),
        (r"\boxed{x > 1 \text{ and } x < 2}", "(1, 2)", r"x > 1 \text{ or } x < 2"),
        (r"\boxed{x^2 < 4}", None, "(-2, 2)"),
        (r"\boxed{c < a < b}", "b > a > c", "a < b < c"),
        (r"\boxed{(12,102)}", "(12, 102)", "12102"),
        (r"\boxed{\{2, 1\}}", "1, 2", "(2, 1)"),
        (r"\boxed{x \in \{1, 2\}}", "2, 1", "1"),
        (r"\boxed{1, 2, 2}", "2, 1, 2", "1, 1, 2"),
        (r"\boxed{2:4:6}", "1:2:3", "1:3:2"),
        (r"\boxed{\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}}", "(0.5, 3)", "(3, 0.5)"),
        (r"\boxed{\text{all real numbers}}", r"(-\infty, \infty)", r"(0, \infty)"),
    ],
    "bold and prose": [
        ("Take 9 from 70. So there are **61** left.", "61", "70"),
        ("That leaves **61 apples** of the 70.", "61", "70"),
        ("**Step 1:** there are **70**. Take 9 away, and 61 are left.", "61", "70"),
        ("So he pays **$1,250.50** for the 3 of them.", "1250.5", "3"),
        ("The fastest of them is **Evelyn**.", "Evelyn", "Carla"),
        ("So she collects 42 eggs in 3 days.", "42", "3"),
        ("So he pays $60 x 12 = $720 over 12 months.", "720", "12"),
        ("He went 60 miles - 35 miles = 25 miles without stopping.", "25", "35"),
        ("It is 8 cm shorter after burning from 1:00 to 5:00.", "8", "5"),
        ("Answer: 3 cats + 4 cats = 7 cats", "7", "4"),
        ("Answer: The sum of 3 and 4 is 7.", "7", "3"),
        ("Answer: 42 (6 times 7)", "42", "7"),
        ("**Final Answer**\n42\n\nIt took 3 steps.", "42", "3"),
        ("Answer: Yes, it is.", r"\text{yes}", "no"),
    ],
    "multiple choice": [
        ("Answer: B) 12 eV", "B", "C"),
        ("Answer: B) 12 eV", "12", "13"),
        ("Answer: C. Both of the gases expand", "(C)", "B"),
        (r"\boxed{\textbf{(D)}\ 17}", "D", "A"),
        (r"\boxed{\textbf{(D)}\ 17}", "17", "18"),
        ("The correct option is (A), since B is too small.", "A", "B"),
        ("So of the four I would pick option C.", "C", "A"),
        ("The answer is **B**: it has the lowest energy.", "B", "A"),
        ("B. The energy is then 12 eV, as shown.", "B", "A"),
        ("Answer: D, the others fail", "D", "A"),
        (r"\boxed{A, C}", "AC", "A"),
        ("Answer: b", "B", "A"),
        ("Answer: B", "B) 12 eV", "C) 12 eV"),
        ("Answer: A or B", None, "A"),
        ("Answer: (A), (B)", None, "A"),
        ("Answer: A) 10 eV or B) 12 eV", None, "A"),
        ("Answer: A) 10 B) 12 C) 14", None, "A"),
        ("Answer: A. B. C. D.", None, "A"),
        ("Answer: A/B", None, "A"),
        ("Answer: A. Or maybe B.", None, "A"),
        ("It surely cannot be option B.", None, "B"),
        ("The answer is not B.", None, "B"),
        ("Answer: A triangle", None, "A"),
    ],
    "spacing and fonts": [
        (r"\boxed{41,\! 250}", "41250", "41, 25"),
        (r"\boxed{1\,000\,000}", "10^6", "1"),
        (r"\boxed{\$1{,}250.50}", "1250.5", "1"),
        (r"\boxed{10080}", r"10,\!080", "10"),
        (r"\boxed{\displaystyle\left(\dfrac{1}{2},\;\mathbf{3}\right)}", "(0.5,3)", "(0.5,3]"),
        (r"\boxed{\boxed{\text{42}}}", "42", "4"),
        (r"\boxed{40 \quad 2}", None, "42"),
        (r"\boxed{\frac 1 2}", "0.5", "12"),
    ],
}
HEDGES = [
    r"\boxed{41} or maybe \boxed{42}",
    r"It is \boxed{41}. Or perhaps \boxed{42}.",
    "\\boxed{41}\n\n\\boxed{42}",
    r"\boxed{41} / \boxed{42}",
    r"\boxed{42} or 41",
    r"\boxed{41 \text{ or } 42}",
    r"\boxed{41 = 42}",
    r"\boxed{41 \approx 42}",
    r"\boxed{\pm 42}",
    r"\boxed{42 \text{ or more}}",
    r"\boxed{\text{not } 42}",
    r"\boxed{x > 42}",
    r"\boxed{42, 41, \ldots}",
    "<answer>41</answer><answer>42</answer>",
    "Answer: 41\nAnswer: 42",
    "Answer: 42 (or 41)",
    "Answer: 42, maybe 41",
    "Answer: 42. Or maybe 41.",
    "Answer: 42 or forty-one",
    "Answer: 42 if n is even, 41 if n is odd",
    "Answer: between 41 and 42",
    "Answer: more than 42",
    "Answer: 41 to 42",
    "I think that it is 41 or 42.",
    "I think that it is **41** or **42**.",
    "I think that it is **42** or 41.",
    "It could be any of 40, 41, 42.",
    "I am sure that it is not 42.",
    "I am sure that it isn't **42**.",
]


@pytest.mark.parametrize(
    ("reply", "right", "wrong"), [pytest.param(*row, id=kind) for kind, rows in KINDS.items() for row in rows]
)
def test_an_answer_is_read_as_a_person_would_read_it(reply, right, wrong):
    assert right is None or math_match(reply, right)
    assert wrong is None or not math_match(reply, wrong)


@pytest.mark.parametrize("reply", HEDGES)
def test_a_hedge_does_not_earn_the_answer_that_it_includes(reply):
    assert not math_match(reply, "42")


def test_fractions_match_exactly_when_python_finds_them_equal():
    draw = random.Random(0)
    forms = ["{} {}/{}", r"{}\frac{{{}}}{{{}}}", r"{}\,\tfrac{{{}}}{{{}}} \text{{ cups}}", r"{} + {} \div {}"]
    for _ in range(60):
        whole, denominator = draw.randint(1, 3), draw.randint(2, 4)
        numerator = draw.randrange(1, denominator)
        value = whole + Fraction(numerator, denominator)
        reply = "Answer: " + draw.choice(forms).format(whole, numerator, denominator)
        for target in (value, value - whole, value + Fraction(1, 10**9)):
            assert math_match(reply, target) == (target == value), reply
