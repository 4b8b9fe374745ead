package harness

const (
	metadataHead = `\{"v":1,"owner":"[^"]+","host":"[^"]*","pid":\d+,"mode":`
	metadataTail = `,"since":\d{13}((,"sequence":\d+)?,"held":\d{13})?\}` // a holder adds its grant a little later
)

// These match the owner metadata that an exclusive claim, a reader and one of three permits leave for operators.
const (
	ExclusivePattern = metadataHead + `"exclusive"` + metadataTail
	ReaderPattern    = metadataHead + `"shared"` + metadataTail
	PermitPattern    = metadataHead + `"shared","permits":3` + metadataTail
)

// SealedPattern matches, in hex, a token, an hour in milliseconds, and "=value".
const SealedPattern = `[0-9a-f]{16}` + `000000000036ee80` + `3d76616c7565`
