"""The kernel plan."""


class Plan: ...
