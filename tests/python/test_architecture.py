"""The folders of src/ include, link and are drawn with the same dependencies, which form no cycle."""

import graphlib
import re

from conftest import ROOT

SOURCE = ROOT / "src"
LISTS = {str(path.parent.relative_to(SOURCE)): path.read_text() for path in SOURCE.glob("*/**/CMakeLists.txt")}
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def folder_of(path):
    """The nearest folder above `path` that builds a target."""
    return next(name for parent in path.parents if (name := str(parent.relative_to(SOURCE))) in LISTS)


def included():
    graph = {folder: set() for folder in LISTS}
    for path in SOURCE.rglob("*"):
        if path.suffix in {".h", ".cc", ".cu", ".cuh", ".in"}:
            # The headers in include/lockstep are no folder's.
            headers = re.findall(r'^#include "(?!lockstep/)(.*)"', path.read_text(), re.MULTILINE)
            assert all((SOURCE / header).exists() for header in headers), f"{path} must include by paths from src/"
            graph[folder_of(path)] |= {folder_of(SOURCE / header) for header in headers}
    return {folder: used - {folder} for folder, used in graph.items()}


def linked():
    """From the text of the lists, because a build without CUDA has no target for it."""
    owners = {}
    for folder, text in LISTS.items():
        [(ours, plain)] = re.findall(
            r"^(?:lockstep_library\((\w+)|add_(?:library|executable)\((\w+))", text, re.MULTILINE
        )
        owners[plain or f"lockstep_{ours}"] = folder
    graph = {}
    for folder, text in LISTS.items():
        arguments = " ".join(re.findall(r"(?:lockstep_library|target_link_libraries)\(\w+([^)]*)\)", text))
        targets = set(re.findall(r"lockstep_\w+", arguments)) - {"lockstep_fmt"}
        graph[folder] = {owners[target] for target in targets} - {folder}
    return graph


def without_shortcuts(graph):
    """The transitive reduction: it leaves out what a folder also reaches through another."""
    reached = {}
    for folder in graphlib.TopologicalSorter(graph).static_order():
        reached[folder] = graph[folder].union(*(reached[used] for used in graph[folder]))
    return {folder: uses.difference(*(reached[used] for used in uses)) for folder, uses in graph.items()}


def table():
    """Each row's folder and what it uses, from the top of the page down."""
    rows = re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", PAGE.partition("| Folder")[2].partition("\n\n")[0], re.MULTILINE)
    return {folder: set(re.findall(r"[\w/]+", uses)) for folder, uses in rows}


def test_each_folder_links_just_the_folders_that_it_includes():
    assert linked() == included()


def test_the_table_lists_what_each_folder_includes():
    assert table() == included()


def test_a_folder_uses_only_those_below_it_in_the_table():
    order = list(table())
    upward = {folder: uses & set(order[: order.index(folder)]) for folder, uses in included().items()}
    assert {folder: uses for folder, uses in upward.items() if uses} == {}


def test_the_diagram_draws_the_includes():
    drawn = {folder: set() for folder in LISTS}
    for folder, uses in re.findall(
        r"^ +([\w/]+) --> (.*)", PAGE.partition("```mermaid")[2].partition("```")[0], re.MULTILINE
    ):
        drawn[folder] |= set(uses.split(" & "))
    assert drawn == without_shortcuts(included())


def test_no_type_of_the_public_header_is_defined_again_inside():
    """They share a namespace, and the linker would merge the two types' inline members without a word."""
    definition = re.compile(r"^(?:struct|class|enum class) (?:\[\[.*?\]\] )?(\w+) [:{]", re.MULTILINE)
    public = set(definition.findall((ROOT / "include/lockstep/llm.h").read_text()))
    files = [file for file in (ROOT / "src").rglob("*") if file.suffix in (".h", ".cc", ".cu", ".cuh")]
    in_namespace = [text for file in files if "namespace lockstep {" in (text := file.read_text())]
    assert {"Llm", "Output"} <= public
    assert public & {name for text in in_namespace for name in definition.findall(text)} == set()
