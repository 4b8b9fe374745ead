package lockurl

import (
	"net/url"
	"regexp"
	"slices"
	"strings"
)

var (
	// wellFormedLogin matches a URL whose password is between ":" and "@", where Parse finds it.
	wellFormedLogin = regexp.MustCompile(`^[^/]*//[\w.%-]*:[^/?]*@`)
	// mistypedLogin captures what lies between a user name and the last "@" before any parameter's value.
	mistypedLogin = regexp.MustCompile(`(?s)^[^/]*(?://[\w.-]*[^\w./-]|//[\w.-]+/|/+[^/]*:)([^?]*\?[^=]*|[^?]*)@`)
	// encodedPassword captures a password whose parameter was percent-encoded as a whole.
	encodedPassword = regexp.MustCompile(`(?is)password%3d(.*)`)
	// refusesParam matches the ways in which backends, clients and servers refuse a parameter by name.
	refusesParam = regexp.MustCompile(`unknown|unexpected|unrecognized|support|spelling|twice`)
	wordPattern  = regexp.MustCompile(`[\pL\pN_]{1,16}`)
)

// MayShowPassword reports whether message quotes a part of the URL raw that could
// be a mistyped password. [Parse] cannot refuse such a URL, since it may be meant as it stands.
func MayShowPassword(raw, message string) bool {
	message = strings.ToLower(message)
	var suspects []string
	if login := mistypedLogin.FindStringSubmatch(raw); login != nil && !wellFormedLogin.MatchString(raw) {
		suspects = append(suspects, login[1])
	}
	if encoded := encodedPassword.FindStringSubmatch(raw); encoded != nil {
		suspects = append(suspects, encoded[1])
	}
	// After an unescaped "&" or "?", the rest of a password reads as the names of parameters.
	_, query, _ := strings.Cut(raw, "?")
	pairs := strings.Split(query, "&")
	first := slices.IndexFunc(pairs, func(pair string) bool { return isPassword(pair) || strings.Contains(pair, "@") })
	if first >= 0 && refusesParam.MatchString(message) {
		for _, pair := range pairs[first:] {
			if key, _, _ := strings.Cut(strings.ToLower(pair), "="); !slices.Contains([]string{"password", "username", "prefix", "ttl", "connect"}, key) {
				suspects = append(suspects, key)
			}
		}
	}
	return slices.ContainsFunc(suspects, func(typed string) bool {
		decoded, _ := url.PathUnescape(typed) // Parse refuses, and does not quote, what cannot be decoded
		words := wordPattern.FindAllString(strings.ToLower(decoded), -1)
		return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(message, word) })
	})
}
