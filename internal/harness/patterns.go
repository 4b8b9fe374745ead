package harness

const (
	noteHead = `\{"v":1,"owner":"[^"]+","host":"[^"]*","pid":\d+,"mode":`
	noteTail = `,"since":\d{13}\}`
)

// These match the notes that an exclusive claim, a reader and one of three permits leave for operators.
const (
	NotePattern   = noteHead + `"exclusive"` + noteTail
	ReaderPattern = noteHead + `"shared"` + noteTail
	PermitPattern = noteHead + `"shared","permits":3` + noteTail
)

// SealedPattern matches, in hex, a token, an hour in milliseconds, and "=value".
const SealedPattern = `[0-9a-f]{16}` + `000000000036ee80` + `3d76616c7565`
