"""Topic patterns: words split at dots, `*` for one word and `#` for zero or more."""


def alternatives(pattern: str) -> list[str]:
    """`a.*|b.#` is two patterns."""
    return pattern.split("|")


def _words(text: str) -> list[str]:
    return text.split(".") if text else []


class Node[Target]:
    __slots__ = ("children", "loops", "targets")

    def __init__(self, *, loops: bool = False) -> None:
        self.children: dict[str, Node[Target]] = {}
        self.targets: set[Target] = set()
        self.loops = loops


class TopicTree[Target]:
    """Follows every pattern at once, a word at a time, so nothing ever backtracks."""

    def __init__(self) -> None:
        self._root: Node[Target] = Node()

    def add(self, pattern: str, target: Target) -> None:
        node = self._root
        for word in _words(pattern):
            if word not in node.children:
                node.children[word] = Node(loops=word == "#")
            node = node.children[word]
        node.targets.add(target)

    def remove(self, pattern: str, target: Target) -> None:
        words, path = _words(pattern), [self._root]
        for word in words:
            path.append(path[-1].children[word])
        path[-1].targets.remove(target)
        while words and not path[-1].targets and not path[-1].children:
            path.pop()
            del path[-1].children[words.pop()]

    def match(self, key: str, *, is_pattern: bool = False) -> list[Node[Target]]:
        """The ends of the patterns that match a key, or that cover all of another pattern."""
        nodes: dict[Node[Target], None] = {}
        _enter(self._root, nodes)
        for word in _words(key):
            star = None if is_pattern and word == "#" else "*"
            following: dict[Node[Target], None] = {}
            for node in nodes:
                if node.loops:
                    _enter(node, following)
                children = node.children
                if word in children:
                    _enter(children[word], following)
                if star in children:
                    _enter(children["*"], following)
            nodes = following
        return [node for node in nodes if node.targets]


def _enter[Target](node: Node[Target] | None, nodes: dict[Node[Target], None]) -> None:
    # `#` may match no word, so reaching a node also reaches the `#` after it.
    while node is not None and node not in nodes:
        nodes[node] = None
        node = node.children.get("#")
