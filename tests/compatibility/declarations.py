"""Writes a C++ program that uses every public declaration of an installation's headers.

It compiles and links against a later installation only if each name, field order, type and call
still does. Templates are checked by name, and their fields by name and order.
"""

import itertools
import json
import re
import subprocess

_numbers = itertools.count()


def _children(node, *kinds):
    """The public members of these kinds that the source spells out."""
    access = "private" if node.get("tagUsed") == "class" else "public"
    for child in node.get("inner", []):
        if child["kind"] == "AccessSpecDecl":
            access = child["access"]
        elif access == "public" and child["kind"] in kinds and not child.get("isImplicit"):
            yield child


def _calls(function, owner=None):
    """Calls it with all of its arguments, and with only the required ones."""
    name, signature = function["name"], function["type"]["qualType"]
    result, callee, receiver = signature[: signature.index("(")], name, []
    if function["kind"] == "CXXConstructorDecl":
        result = owner
    elif owner and function.get("storageClass") == "static":
        callee = f"{owner}::{name}"
    elif owner:
        qualifiers = signature[signature.rindex(")") + 1 :]
        receiver = [f"{owner} {qualifiers}{'' if '&' in qualifiers else '&'} self"]
        callee = f"static_cast<decltype(self)>(self).{name}"
    given = list(_children(function, "ParmVarDecl"))
    for count in sorted({len(given), sum("init" not in parameter for parameter in given)}):
        declared = [f"{p['type']['qualType']} p{i}" for i, p in enumerate(given[:count])]
        passed = ", ".join(f"std::forward<decltype(p{i})>(p{i})" for i in range(count))
        head = f"{result} Use{next(_numbers)}({', '.join(receiver + declared)})"
        yield f"{head} {{ return {callee}({passed}); }}"


def _record(record, name, is_template=False):
    fields = list(_children(record, "FieldDecl"))
    if record["definitionData"].get("isAggregate") and "bases" not in record:
        scalars = [field["name"] for field in fields if "[" not in field["type"]["qualType"]]
        values = ", ".join(f".{field} = from.{field}" for field in scalars)
        yield f"{name} Use{next(_numbers)}(const {name}& from) {{ return {{{values}}}; }}"
    if is_template:
        return
    for member in _children(record, "FieldDecl", "VarDecl"):
        types = f"decltype({name}::{member['name']}), {member['type']['qualType']}"
        yield f"static_assert(std::is_same_v<{types}>);"
    for method in _children(record, "CXXMethodDecl", "CXXConstructorDecl"):
        yield from _calls(method, name)


def _namespace(node, outer=""):
    scope = f"{outer}::{node['name']}"
    yield f"namespace {node['name']} {{"
    for child in node.get("inner", []):
        kind, name = child["kind"], child.get("name")
        if kind == "NamespaceDecl":
            yield from _namespace(child, scope)
        elif kind == "EnumDecl":
            for value in _children(child, "EnumConstantDecl"):
                yield f"{name} Use{next(_numbers)}() {{ return {name}::{value['name']}; }}"
        elif kind == "FunctionDecl":
            yield from _calls(child)
        elif kind == "CXXRecordDecl" and child.get("completeDefinition"):
            yield from _record(child, name)
        elif kind == "ClassTemplateDecl":
            yield from _record(next(_children(child, "CXXRecordDecl")), f"{name}<int>", True)
        elif kind in ("FunctionTemplateDecl", "TypeAliasDecl", "VarDecl"):
            yield f"namespace use{next(_numbers)} {{ using {scope}::{name}; }}"
    yield "}"


def program(prefix):
    """Needs clang 15 or later. Leaves out a header that includes one that is not installed."""
    folders = [prefix / "include/stillvox", prefix / "include", prefix / "lib/stillvox/include"]
    includes = ["#include <type_traits>", "#include <utility>"]
    for header in sorted(folders[0].rglob("*.h")):
        needed = re.findall(r'#include "(.+)"', header.read_text())
        if all(any((folder / name).exists() for folder in folders) for name in needed):
            base = folders[1] if header.parent == folders[0] else folders[0]
            includes.append(f"#include <{header.relative_to(base)}>")
    command = ["clang++", "-std=c++20", "-fsyntax-only", *(f"-I{folder}" for folder in folders)]
    command += ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=stillvox", "-xc++", "-"]
    dump = subprocess.check_output(command, input="\n".join(includes), text=True)
    nodes = json.loads("[" + dump.replace("\n}\n{", "\n},\n{") + "]")
    uses = [line for node in nodes if node["kind"] == "NamespaceDecl" for line in _namespace(node)]
    return "\n".join([*includes, *uses, "int main() {}\n"])
