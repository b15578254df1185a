"""Turns a conversation into a prompt, and reads the reasoning and tool calls of a reply."""
