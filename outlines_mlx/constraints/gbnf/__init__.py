"""GBNF, the grammars of llama.cpp, rewritten as Lark that derives the same strings."""
