from hypothesis import example, given, settings
from hypothesis import strategies as st

from ismt.data.copies import CopyFinder

# Long enough that some files differ only outside the sampled bytes.
contents = st.lists(st.sampled_from([b"a" * 1500, b"b" * 1500]), min_size=1, max_size=3).map(b"".join)


@settings(derandomize=True, deadline=None, max_examples=40)
@example([b"a" * 3000], [b"b" + b"a" * 2999])
@given(st.lists(contents, max_size=5), st.lists(contents, max_size=5))
def test_exactly_the_identical_files_are_found(tmp_path_factory, ours, theirs):
    folder = tmp_path_factory.mktemp("copies")
    content = {str(folder / str(i)): data for i, data in enumerate(ours + theirs)}
    for i, data in enumerate(ours + theirs):
        (folder / str(i)).write_bytes(data)
    files, originals = list(content)[: len(ours)], list(content)[len(ours) :]
    found = CopyFinder().find([*files, str(folder / "missing")], [*originals, str(folder / "gone")])
    assert found.keys() == {file for file in files if content[file] in theirs}
    assert all(content[file] == content[original] for file, original in found.items())
