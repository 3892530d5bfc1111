"""What an agent talks to: messages to tokens, tool calls, recording and scoring."""
