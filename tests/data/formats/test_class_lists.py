"""Parsing class lists from users and from labelling tools."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from afa_d2 import UserError
from afa_d2.data.formats.class_list import read_class_list


def parse_class_list(tmp_path, content, name="classes.txt"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_class_list(tmp_path / name).label_space


@pytest.mark.parametrize(
    "text",
    [
        "road 128 64 128\ntraffic light 2 250 170 30\n",
        "\ufeffroad,128,64,128\r\n\r\n,,,\r\ntraffic light 2,250,170,30",
        'Name;R;G;B\r"road";128;64;128\r"traffic light 2";250;170;30\r',
        "# my classes\nroad\t#804080\ntraffic light 2  #FAAA1E\n",
        "road (128, 64, 128)\ntraffic light 2: rgb(250,170,30)\n",
        "name,b,g,r\nroad,128,64,128\ntraffic light 2,30,170,250\n",
        "128 64 128\troad\n250 170 30\ttraffic light 2\n",
        "id,name,colour\n0,road,#804080\n1,traffic light 2,#faaa1e\n",
    ],
)
def test_class_list_syntax_variants_are_equivalent(tmp_path, text):
    label_space = parse_class_list(tmp_path, text)
    assert label_space.names == ("road", "traffic light 2")
    assert [label_space.value_to_label[value] for value in (0, 1)] == [0, 1]
    assert label_space.colors == ((128, 64, 128), (250, 170, 30))


def test_numbered_lines_set_mask_values_and_ignore_is_not_a_class(tmp_path):
    label_space = parse_class_list(tmp_path, "0 ignore\n10 road\n20 sky\n")
    assert label_space.names == ("road", "sky")
    assert [label_space.value_to_label.get(value) for value in (0, 10, 20, 1)] == [255, 0, 1, None]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "0 classes"),
        ("road\nroad\n", "road more than once"),
        ("road 1 2 3\nsky 1 2 3\n", "more than once"),
        ("road 1 2 3\nsky\n", "line 2.*no colour"),
        ("road 1 2 300\nsky 1 2 3\n", "line 1.*255"),
        ("road,1.0,2.0,3.0\nsky,4.0,5.0,6.0\n", "line 1.*whole numbers"),
        ("road,1,2,3,checked\nsky,4,5,6,checked\n", "no other column"),
        ("name b g r\nroad 1 2 3\nsky 4 5 6\n", "order R G B"),
        ("0 road\nsky\n2 car\n", "line 2.*no number"),
        ("road\n2 wheeler\nsky\n", "Number every line"),
        ("0E+00,road\n1.0E+01,sky\n", "without an exponent"),
        ("1 road\n1 sky\n", "1 more than once"),
        ("0 road\n* sky\n", "only with `ignore`"),
        ("label\nroad\nsky\n", "title or a class"),
        ("road\nsky\n".encode("utf-16"), "UTF-8"),
        ("".join(f"c{n}\n" for n in range(2001)), "2001 classes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_class_list_error_names_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_class_list(tmp_path, text)


@pytest.mark.parametrize(
    "name, text",
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, leaf\n2, stem\n"),
        ("labels.txt", "__ignore__\nbackground\nleaf\nstem\n"),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\nleaf:1,2,3::\nstem:4,5,6::",
        ),
        ("dataset.json", '{"labels": {"background": 0, "leaf": 1, "stem": 2}}'),
        ("dataset.json", '{"labels": {"0": "background", "1": "leaf", "2": "stem"}}'),
        ("classes.csv", "Pixel Value,Class,Done\n0,background,x\n1,leaf,x\n2,stem,x"),
        ("classes.txt", "background, leaf, stem"),
        ("classes.csv", "name,id,notes\nbackground,0,x\nleaf,1,y\nstem,2,z"),
    ],
)
def test_labelling_tool_class_lists_keep_their_indices(tmp_path, name, text):
    label_space = parse_class_list(tmp_path, text, name)
    assert label_space.names == ("background", "leaf", "stem")
    assert [label_space.value_to_label[value] for value in range(3)] == [0, 1, 2]


def test_value_ranges_negative_values_and_wildcard_are_parsed(tmp_path):
    label_space = parse_class_list(
        tmp_path, "-9999 ignore\n-1 water\n1+4 land\n10-12 land\n7 2 wheeler\n* ignore"
    )
    assert label_space.names == ("water", "land", "2 wheeler") and label_space.ignores_other_values
    actual = [label_space.value_to_label[value] for value in (-9999, -1, 1, 4, 10, 11, 12, 7)]
    assert actual == [255, 0, 1, 1, 1, 1, 1, 2]


NAMES = ["road", "traffic light", "3d print", "Straße", "道路", "class 7", "label"]
TITLES = ["", "Wert{0}Klasse", "值{0}类别", "Pixel Value{0}Class", "Légende du projet"]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(NAMES), min_size=2, unique=True),
    st.sampled_from([" ", "\t", ",", ", ", ";", ":", ": ", " = ", "|"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(TITLES),
    st.sampled_from([0, 1, 10]),
    st.booleans(),
)
def test_numbered_list_is_independent_of_separator_title_and_column_order(
    tmp_path_factory, names, separator, line_end, title, first_value, number_first
):
    values = [first_value + 2 * index for index in range(len(names))]
    pairs = zip(map(str, values), names, strict=True)
    rows = [separator.join(pair if number_first else pair[::-1]) for pair in pairs]
    text = line_end.join([title.format(separator), *rows])
    label_space = parse_class_list(tmp_path_factory.getbasetemp(), text)
    assert (label_space.names, label_space.values) == (tuple(names), tuple(values))
