package format

import (
	"strconv"
	"strings"
	"sync"
)

const slots = 16384

// SlotTag returns the least number that hashes to key's slot. It is a stored format.
func SlotTag(key string) string { return strconv.Itoa(int(slotTags()[slot(key)])) }

// SlotTags returns the tag of every slot.
func SlotTags() (tags []string) {
	for _, tag := range slotTags() {
		tags = append(tags, strconv.Itoa(int(tag)))
	}
	return tags
}

// slotTags has, for each slot, the least number that hashes to it. A name may
// have braces anywhere, so it cannot serve as a tag itself.
var slotTags = sync.OnceValue(func() *[slots]int32 {
	var tags [slots]int32
	seen := make([]bool, slots)
	for number, found := int32(0), 0; found < slots; number++ {
		if s := slot(strconv.Itoa(int(number))); !seen[s] {
			tags[s], seen[s] = number, true
			found++
		}
	}
	return &tags
})

// slot is Redis Cluster's hash: the CRC-16/XMODEM of a key's tag, or of the whole key.
func slot(key string) uint16 {
	if _, rest, opened := strings.Cut(key, "{"); opened {
		if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
			key = tag
		}
	}
	var crc uint16
	for i := range len(key) {
		crc ^= uint16(key[i]) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
	}
	return crc % slots
}
