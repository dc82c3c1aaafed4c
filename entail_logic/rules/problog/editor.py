"""Write a rule file without losing its user's edits."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from entail_logic.rules.problog import writer
from entail_logic.rules.problog.grounder import find_reserved_tables, rename_tables
from entail_logic.rules.problog.parser import Statement, find_comments
from entail_logic.rules.problog.prelude import ORDER_HEADING, PRELUDE
from entail_logic.rules.problog.reader import ParsedLine, RuleFile, get_item_key, parse_rule_file
from entail_logic.rules.problog.writer import FileContent, OutputLine, get_relations, is_rule
from entail_logic.tables.sources import open_output, read_text, validate_problog_path
from entail_logic.utils.errors import EntailError, ErrorCollector
from entail_logic.utils.files import FilePath

_HEADING = "|".join([writer.TOPIC_HEADING.format(".*"), *map(re.escape, writer.SECTION_HEADINGS)])
_NEXT_SECTION = "|".join(re.escape(text.partition("\n")[0]) for text in writer.SECTION_HEADINGS)
_EMPTY_SECTION = re.compile(rf"^(?:{_HEADING})$\s*+(?={_HEADING}|{_NEXT_SECTION}|\Z)", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^%.*", re.MULTILINE)
_ADJACENT_LINE = re.compile(r"\n.")
_DELETED = "\ud800"  # marks a deleted span; a lone surrogate cannot occur in UTF-8 text


class _Splice(NamedTuple):
    """Replaces `text[start:end]`."""

    start: int
    end: int
    replacement: str


def read_existing_text(path: FilePath) -> str:
    """Read a rule file, or return "" if it does not exist."""
    return read_text(path) if Path(path).is_file() else ""


def save_text(text: str, path: FilePath, overwrite: bool) -> None:
    """Write a rule file. A file with a user's edits is replaced only if `overwrite` is true."""
    validate_problog_path(path)
    old_text = None if overwrite else read_existing_text(path)
    if old_text and old_text != text and not _is_unedited(old_text, str(path)):
        raise EntailError(
            f"{path} was written or edited by hand, and saving would lose that. "
            "Name another file, delete this one, or in Python pass overwrite=True."
        )
    replace_text(path, old_text, text)


def replace_text(path: FilePath, expected_text: str | None, new_text: str) -> None:
    """Write `new_text`, compressed as the suffix says, unless the file has changed meanwhile."""
    with open_output(path) as stream:
        stream.write(new_text.encode(errors="backslashreplace"))
        if expected_text is not None and read_existing_text(path) != expected_text:
            raise EntailError(
                f"{path} was changed while this ran, so nothing was written, and that change is "
                "kept. Run this again."
            )


def format_updated_file(file: RuleFile, content: FileContent) -> str:
    """Format `content` into `file`, so that the user's statements and comments stay in position."""
    if file.is_unedited():
        return writer.format_file(content)
    lines = _select_generated_lines(file, content)
    clauses = [item for item in content.items if isinstance(item, Statement)]
    editor = _BodyEditor(file, lines, find_reserved_tables(clauses))
    blocks = [
        writer.format_header(content),
        editor.format_body(),
        writer.format_footer(content, lines),
    ]
    return "\n\n".join(filter(None, blocks))


def _is_unedited(text: str, name: str) -> bool:
    errors = ErrorCollector()
    try:
        file = parse_rule_file(text, name, errors)
    except EntailError:
        return False
    return not errors.messages and file.is_unedited()


def _is_learned(line: ParsedLine) -> bool:
    return any(rule.learned for rule in get_relations(line.item))


def _select_generated_lines(file: RuleFile, content: FileContent) -> list[OutputLine]:
    """Lay out `content` without what the user's own lines already state."""
    user_items = [
        line.item for line in file.lines if not (line.is_replaceable or _is_learned(line))
    ]
    # A rule can be stated several times. Anything else has one line, and the user's wins.
    user_rules = Counter(str(rule) for item in user_items for rule in get_relations(item))
    user_keys = {get_item_key(item) for item in user_items if not is_rule(item)}
    items = []
    for item in content.items:
        is_stated_rule = any(not (rule.mined or rule.learned) for rule in get_relations(item))
        if is_stated_rule and user_rules[str(item)] > 0:
            user_rules[str(item)] -= 1
        else:
            items.append(item)
    lines = writer.build_lines(content._replace(items=items))
    return [line for line in lines if get_item_key(line.item) not in user_keys]


def _get_line_key(item: writer.Item) -> Hashable:
    """Extend `get_item_key`, because a mined and a user's rule may differ only in strength."""
    return get_item_key(item), any(rule.mined for rule in get_relations(item))


class _BodyEditor:
    """Updates or deletes the generated statements of a file in place, and inserts new ones."""

    def __init__(self, file: RuleFile, lines: list[OutputLine], reserved_tables: set[str]) -> None:
        self._file, self._lines, self._reserved_tables = file, lines, reserved_tables
        self._pending: dict[Hashable, list[OutputLine]] = defaultdict(list)
        for line in lines:
            self._pending[_get_line_key(line.item)].append(line)
        self._section_ends: dict[str, int] = {}  # by heading
        self._rules_end: int | None = None

    def format_body(self) -> str:
        """Format the file without its header and footer, which are always written afresh."""
        splices = [_Splice(start, end, _DELETED) for start, end in self._iter_boilerplate_spans()]
        for old in self._file.lines:
            if old.raw.span and (replacement := self._update_line(old, *old.raw.span)) is not None:
                splices.append(_Splice(*old.raw.span, replacement))
        new_sections = []
        new_lines = [x for x in self._lines if x in self._pending[_get_line_key(x.item)]]
        for heading, group in groupby(new_lines, key=lambda line: line.heading):
            section = list(group)
            if splice := self._insert_lines(heading, section):
                splices.append(splice)
            else:
                new_sections.append(f"{heading}\n{writer.join_lines(section)}".lstrip())
        body = _remove_deleted_lines(_apply_splices(self._file.text, splices))
        return _EMPTY_SECTION.sub("", "\n\n".join([body.rstrip(), *new_sections])).strip("\n")

    def _iter_boilerplate_spans(self) -> Iterator[tuple[int, int]]:
        record = self._file.record
        comments = {writer.RECORD_HEADING, ORDER_HEADING}
        comments.update(find_comments(PRELUDE), writer.HEADER.splitlines())
        comments.update(writer.wrap_notes([*record.notes.values(), *record.fit_notes.values()]))
        yield from self._file.boilerplate_spans
        for match in _COMMENT_LINE.finditer(self._file.text):
            if match[0] in comments:
                yield match.span()

    def _update_line(self, old: ParsedLine, start: int, end: int) -> str | None:
        """Return the replacement for an existing statement, or None if it stays as it is."""
        text = self._file.text
        pending = self._pending.get(_get_line_key(old.item))
        if pending and (old.is_replaceable or _is_learned(old)):
            line = _add_user_comment(pending.pop(), self._get_user_comment(old))
            if not old.is_replaceable:  # a learned rule, which stays among the user's lines
                return str(line)
            self._section_ends[line.heading] = end
            if not is_rule(line.item):
                return str(line)
            self._rules_end = end
            needs_blank_line = old.is_generated and _ADJACENT_LINE.match(text, end)
            return f"{line}\n" if needs_blank_line else str(line)
        if old.is_replaceable:
            comment = self._get_user_comment(old).strip()
            return f"% (its line is no longer mined) {comment}" if comment else _DELETED
        if self._reserved_tables:
            return rename_tables(text[start:end], self._reserved_tables)
        return None

    def _get_user_comment(self, line: ParsedLine) -> str:
        """Return the part of a statement's comments that the library did not write."""
        if isinstance(line.item, Statement):
            return line.raw.comment
        generated = writer.format_comment(line.item, self._file.record.term_names)
        inner = (" ".join(comment.split()) for comment in find_comments(line.raw.text))
        return "  ".join([line.raw.comment.removeprefix(generated), *inner])

    def _insert_lines(self, heading: str, lines: Sequence[OutputLine]) -> _Splice | None:
        """Insert lines into an existing section, or return None if they belong at the end."""
        block = writer.join_lines(lines)
        if (position := self._section_ends.get(heading)) is not None:
            return _Splice(position, position, lines[0].separator + block)
        if heading and (start := self._file.text.find(f"{heading}\n")) >= 0:
            return _Splice(start + len(heading), start + len(heading), f"\n{block}")
        if not is_rule(lines[0].item):
            return None
        section = f"{heading}\n{block}".lstrip()
        if self._rules_end is not None:
            return _Splice(self._rules_end, self._rules_end, f"\n\n{section}")
        has_generated_lines = any(line.is_generated for line in self._file.lines)
        return _Splice(0, 0, f"{section}\n\n") if has_generated_lines else None


def _add_user_comment(line: OutputLine, user_comment: str) -> OutputLine:
    """Append the user's comment, which may continue the generated one or start with its own %."""
    if isinstance(line.item, Statement):  # a copied clause brings its own comment
        return line._replace(comment=user_comment or line.comment)
    if line.comment:
        separator = "  " if user_comment.startswith("%") else ""
        return line._replace(comment=f"{line.comment}{separator}{user_comment}")
    comment = user_comment.strip()
    if comment and not comment.startswith("%"):
        comment = f"% {comment}"
    return line._replace(comment=comment)


def _apply_splices(text: str, splices: list[_Splice]) -> str:
    pieces, position = [], 0
    for start, end, replacement in sorted(splices, key=lambda splice: (splice.start, splice.end)):
        pieces += [text[position:start], replacement]
        may_end_in_comment = "%" in replacement.rpartition("\n")[2]
        if may_end_in_comment and text[end : end + 1] not in ("\n", ""):
            pieces.append("\n")  # or the rest of the line would become part of the comment
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _remove_deleted_lines(text: str) -> str:
    """Remove the `_DELETED` markers, the lines that they empty, and doubled blank lines there."""
    lines: list[str] = []
    skip_blank_line = False
    for marked_line in text.split("\n"):
        line = marked_line.replace(_DELETED, "")
        if _DELETED in marked_line and not line.strip():
            skip_blank_line = not lines or not lines[-1]
        elif line or not skip_blank_line:
            lines.append(line)
            skip_blank_line = False
    return "\n".join(lines)
