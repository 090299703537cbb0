from robowin.errors import DatasetError, Problem


def test_each_remedy_is_told_once():
    error = DatasetError(*(Problem(file, (), "it is torn", remedy) for file, remedy in ("aX", "bX", "cY")))
    assert str(error).splitlines() == ["a: it is torn. X", "b: it is torn.", "c: it is torn. Y"]
