"""Windows computed the slow, obvious way, for comparison."""


def window(episode, position, offsets):
    """The cells of the list `episode` at `offsets` from `position`, and which of them are padding."""
    cells, is_pad = [], []
    for offset in offsets:
        at = position + offset
        if at < 0:
            cells.append(episode[0])
        elif at >= len(episode):
            cells.append(episode[-1])
        else:
            cells.append(episode[at])
        is_pad.append(at < 0 or at >= len(episode))
    return cells, is_pad


def anchors(lengths, stride=1, must_fit=()):
    """`(episode, position)` of each anchor from which all the offsets `must_fit` stay inside the episode."""
    return [
        (episode, position)
        for episode, length in enumerate(lengths)
        for position in range(0, length, stride)
        if all(0 <= position + offset < length for offset in must_fit)
    ]
