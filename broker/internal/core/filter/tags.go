package filter

import "strings"

// TagsOf splits RocketMQ's expression of tags, such as "paid || sent". It returns none for "*", which is every message.
func TagsOf(expression string) (tags []string) {
	if strings.TrimSpace(expression) == "*" {
		return nil
	}
	for tag := range strings.SplitSeq(expression, "||") {
		if tag = strings.TrimSpace(tag); tag != "" {
			tags = append(tags, tag)
		}
		if len(tags) > MaxTags {
			break // enough for Compile to refuse
		}
	}
	return tags
}
