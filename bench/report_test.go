package bench

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/distlock/distlock/internal/testkit/locktest"
)

const readme, page, chart = "../README.md", "../docs/benchmarks.md", "../docs/performance.svg"

// rounded keeps two significant digits, which is all that these measurements have.
func rounded(value float64) string {
	kept, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 2, 64), 64)
	return strconv.FormatFloat(kept, 'f', -1, 64)
}

func grouped(value float64) string {
	digits := strconv.FormatFloat(value, 'f', 0, 64)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

func short(d time.Duration) string {
	if d < time.Millisecond {
		return rounded(d.Seconds()*1e6) + " µs"
	}
	return rounded(d.Seconds()*1e3) + " ms"
}

func (r result) ratioText() string {
	return fmt.Sprintf("%s× (%s–%s)", rounded(r.ratio), rounded(r.lowest), rounded(r.highest))
}

func (s series) waitText() string {
	return short(median(s, func(x sample) time.Duration { return x.p50 })) + ", " + short(median(s, func(x sample) time.Duration { return x.p99 }))
}

func (s series) requestsText() string {
	return rounded(median(s, func(x sample) float64 { return x.requestsPerCycle }))
}

func (s series) sharesText() string {
	return fmt.Sprintf("%.0f%%", 100*median(s, func(x sample) float64 { return x.unevenness }))
}

// speedTable has a row for each store whose cells are not empty, and a column for each of the workloads.
func speedTable(results []result, columns []workload, cell func(result) string) string {
	table := "| Store |"
	for _, w := range columns {
		table += " " + w.title + " |"
	}
	table += "\n" + strings.Repeat("|---", 1+len(columns)) + "|\n"
	for ofStore := range slices.Chunk(results, len(workloads)) {
		var cells []string
		for _, w := range columns {
			cells = append(cells, cell(ofStore[slices.Index(workloads, w)]))
		}
		if cells[0] != "" {
			table += "| " + ofStore[0].store + " | " + strings.Join(cells, " | ") + " |\n"
		}
	}
	return table
}

func workloadsNamed(ids ...string) (named []workload) {
	for _, id := range ids {
		named = append(named, workloads[slices.IndexFunc(workloads, func(w workload) bool { return w.id == id })])
	}
	return named
}

// writeSpeed takes the results of every workload, store by store.
func writeSpeed(t testing.TB, results []result) {
	headline := workloadsNamed("lone", "names", "turns", "work")
	writeSectionOf(t, readme, "headline", speedTable(results, headline, func(r result) string { return rounded(r.ratio) + "×" }))
	writeSection(t, "speed", speedTable(results, workloads, result.ratioText))
	writeSection(t, "rates", speedTable(results, headline, func(r result) string { return grouped(r.ours.perSecond()) }))
	writeSection(t, "bare", speedTable(results, workloadsNamed("lone", "far-lone", "names", "turns", "busy", "far-turns"), func(r result) string {
		if r.bare.samples == nil {
			return ""
		}
		return rounded(r.ours.perSecond()/r.bare.perSecond()) + "×"
	}))
	writeChart(t, results)
}

func writeSection(t testing.TB, name, text string) { writeSectionOf(t, page, name, text) }

// writeSectionOf replaces what stands between two comments in a file.
func writeSectionOf(t testing.TB, path, name, text string) {
	marker := "<!-- " + name + " -->\n"
	parts := strings.Split(string(locktest.Succeeds(os.ReadFile(path))(t)), marker)
	if len(parts) != 3 {
		t.Fatalf("%s must have %q twice", path, marker)
	}
	parts[1] = "\n" + text + "\n"
	locktest.Must(t, os.WriteFile(path, []byte(strings.Join(parts, marker)), 0o644))
}

// writeChart draws each ratio as a bar from 1×, on a scale of powers, so that a loss is as long as the same gain.
func writeChart(t testing.TB, results []result) {
	const width, rowHeight, top = 860, 17, 44
	x := func(ratio float64) float64 { return 400 + 46*math.Log2(ratio) }
	height := top + rowHeight*(len(results)+len(stores)) + 10
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", width, height)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/><text x="10" y="18" font-weight="bold">Lock cycles a second, as a ratio to the fastest peer</text>` + "\n")
	for _, tick := range []float64{0.25, 0.5, 1, 2, 4, 10, 30, 100, 300} {
		fmt.Fprintf(&svg, `<path d="M%.0f %d V%d" stroke="#ddd"/><text x="%.0f" y="%d" text-anchor="middle">%v×</text>`+"\n", x(tick), top, height-10, x(tick), top-6, tick)
	}
	y := top
	for _, r := range results {
		if r.floor.samples != nil {
			y += rowHeight
			fmt.Fprintf(&svg, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y-4, r.store)
		}
		y += rowHeight
		colour := "#2b7bba"
		if r.ratio < 1 {
			colour = "#d9541e"
		}
		fmt.Fprintf(&svg, `<text x="22" y="%d">%s</text><path d="M%.0f %d H%.1f" stroke="%s" stroke-width="11"/><path d="M%.1f %[4]d H%.1[8]f" stroke="black"/><text x="%.0f" y="%[1]d">%[10]s×</text>`+"\n",
			y-4, r.workload.title, x(1), y-8, x(r.ratio), colour, x(r.lowest), x(r.highest), max(x(r.highest), x(1))+6, rounded(r.ratio))
	}
	locktest.Must(t, os.WriteFile(chart, []byte(svg.String()+"</svg>\n"), 0o644))
}
