package report

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
)

// section is a piece of Markdown that a document can have filled in. It is empty without figures.
type section struct {
	name, title string
	render      func(Results) string
}

var sections = []section{
	{"headline", "Perigee's rate, and how many times each peer's that is", Results.headline},
	{"rates", "Messages a second", sideBySide(figureOf, Send128, Send1K, Consume128, Consume1K, Callers, Sync, Keyed128, Keyed1K, Handle128, Handle1K, Shared128, Shared1K, Queues8, Queues2K, Queues10K, Queues50K)},
	{"latency", "Milliseconds from send to receive", sideBySide(figureOf, Latency)},
	{"written", "What reaches the disk, for each replica", sideBySide(figureWithUnit, Written128, Written1K, WrittenSync)},
	{"costs", "CPU time for a message in µs, as servers + client; and the largest server's memory in MiB", sideBySide(costsOf, Send128, Send1K, Consume1K, Callers)},
	{"jobs", "Many workers, requests and quotas", sideBySide(figureWithUnit, Workers100, Workers1000, InFlight100K, InFlight1M, OneWay, Request, Unflooded, BesideFlood, Flood)},
	{"job-aims", "The aims of job queues, requests and quotas", aimsOf(Shared128, Shared1K, Workers1000, InFlight1M, Request, Flood, BesideFlood)},
	{"long", "The long workloads", sideBySide(figureWithUnit, Disk, Burst, Sustained, Quiet, BesideCold, ColdRead, Small, Large)},
	{"long-aims", "The aims of the long workloads", aimsOf(Sustained, BesideCold, Large)},
	{"remoting", "RocketMQ's remoting client on both servers", sameClient(perigeeRemoting, rocketMQSolo)},
	{"grpc", "RocketMQ's gRPC client on both servers", sameClient(perigeeGRPC, rocketMQProxy)},
	{"warmth", "The share of the recorded CPU time that JVMs spent on compiling", Results.warmth},
	{"aims", "Aims", verdictsWhere(func(v Verdict) bool { return v.Against != release })},
	{"missed", "Missed aims", verdictsWhere(func(v Verdict) bool { return !v.Met })},
	{"release", "Against the release", verdictsWhere(func(v Verdict) bool { return v.Against == release })},
	{"all", "Every figure", func(r Results) string { return r.figures().markdown() }},
	{"notes", "Notes", Results.noteList},
}

// product is a column: a system, in the better of its ways.
type product struct{ system, title string }

var (
	peers    = []product{{kafka, "Kafka"}, {rocketMQ, "RocketMQ"}, {rabbitMQ, "RabbitMQ"}, {nats, "NATS"}}
	products = append([]product{{perigee, "Perigee"}, {release, "The release"}}, peers...)
)

func (r Results) headline() string {
	t := table{{"Work", "Replicas", "Messages a second"}}
	for _, p := range peers {
		t[0] = append(t[0], p.title)
	}
	for _, row := range []Row{Send128, Send1K, Consume128, Consume1K, Callers} {
		for _, n := range r.replicas() {
			cells := []string{rate.label(row), strconv.Itoa(n), r.cell(rate, Key{row, n, perigee}, "")}
			for _, p := range peers {
				cells = append(cells, r.ratio(Key{row, n, perigee}, p.system))
			}
			if cells[2] != "" {
				t = append(t, cells)
			}
		}
	}
	return t.withoutEmptyColumns().markdown()
}

// ratio is how many times another system's rate that of key is. It is empty unless an invocation has both.
func (r Results) ratio(key Key, other string) string {
	ratios, _ := r.values(target{row: key.Row, metric: rate, system: key.System, against: peer(other)}, key.Replicas)
	if len(ratios) == 0 {
		return ""
	}
	return spreadOf(ratios).in("×")
}

// sameClient renders two systems that one client drives.
func sameClient(ours, theirs string) func(Results) string {
	return func(r Results) string {
		t := table{{"Work", "Replicas", "Perigee, msg/s", "RocketMQ, msg/s", "Ratio", "µs for a message on Perigee, servers + client", "On RocketMQ"}}
		for _, key := range r.keys() {
			other := Key{key.Row, key.Replicas, theirs}
			if key.System == ours && key.Row != Latency && r.ratio(key, theirs) != "" {
				t = append(t, []string{
					rate.label(key.Row), strconv.Itoa(key.Replicas), r.cell(rate, key, ""), r.cell(rate, other, ""),
					r.ratio(key, theirs), r.cpuOf(key), r.cpuOf(other),
				})
			}
		}
		return t.markdown()
	}
}

func (r Results) warmth() string {
	t := table{{"System", "Replicas", "Compiling, median and range of its rows"}}
	for _, system := range systemOrder {
		for _, n := range r.replicas() {
			var shares []float64
			for _, info := range rows {
				if share := r.over(compiling, Key{info.row, n, system}).median; share > 0 {
					shares = append(shares, share)
				}
			}
			if len(shares) > 0 {
				t = append(t, []string{system, strconv.Itoa(n), spreadOf(shares).in("%")})
			}
		}
	}
	return t.markdown()
}

func (r Results) cpuOf(key Key) string {
	return figure(r.over(serverCPU, key).median) + " + " + figure(r.over(clientCPU, key).median)
}

func figureOf(r Results, m metric, key Key) string       { return r.cell(m, key, "") }
func figureWithUnit(r Results, m metric, key Key) string { return r.cell(m, key, " "+m.unit) }

func costsOf(r Results, m metric, key Key) string {
	if r.over(m, key).median == 0 {
		return ""
	}
	return r.cpuOf(key) + "; " + figure(r.over(anonymous, key).high)
}

// sideBySide renders rows with a column for each product.
func sideBySide(cell func(Results, metric, Key) string, rows ...Row) func(Results) string {
	return func(r Results) string {
		t := table{{"Work", "Replicas"}}
		for _, p := range products {
			t[0] = append(t[0], p.title)
		}
		replicas := r.replicas()
		for _, row := range rows {
			for _, m := range row.info().metrics {
				for _, n := range replicas {
					var cells []string
					for _, p := range products {
						cells = append(cells, cell(r, m, r.better(m, Key{row, n, p.system})))
					}
					if slices.Max(cells) != "" {
						t = append(t, append([]string{m.label(row), strconv.Itoa(n)}, cells...))
					}
				}
			}
		}
		return t.withoutEmptyColumns().markdown()
	}
}

func (t table) withoutEmptyColumns() table {
	for column := len(t[0]) - 1; column >= 0; column-- {
		if !slices.ContainsFunc(t[1:], func(cells []string) bool { return cells[column] != "" }) {
			for i := range t {
				t[i] = slices.Delete(t[i], column, column+1)
			}
		}
	}
	return t
}

func verdictsWhere(wanted func(Verdict) bool) func(Results) string {
	return func(r Results) string {
		return verdictTable(slices.DeleteFunc(r.Verdicts(), func(v Verdict) bool { return !wanted(v) })).markdown()
	}
}

// aimsOf renders the targets of some rows, but for those against the release.
func aimsOf(rows ...Row) func(Results) string {
	return func(r Results) string {
		other := func(t target) bool { return !slices.Contains(rows, t.row) || slices.Equal(t.against, peer(release)) }
		return verdictTable(r.verdicts(slices.DeleteFunc(slices.Clone(targets), other))).markdown()
	}
}

func marked(name, text string) string {
	return "<!-- bench:" + name + " -->\n\n" + text + "\n<!-- /bench -->"
}

var marks = regexp.MustCompile(`(?s)<!-- bench:(\S*) -->(.*?)(<!-- /bench -->|<!-- bench:|$)`)

// Fill returns a document with the section NAME between each <!-- bench:NAME --> and the next <!-- /bench -->.
func (r Results) Fill(document string) (filled string, err error) {
	filled = marks.ReplaceAllStringFunc(document, func(old string) string {
		found := marks.FindStringSubmatch(old)
		i := slices.IndexFunc(sections, func(s section) bool { return s.name == found[1] })
		switch {
		case i < 0:
			err = errors.Join(err, fmt.Errorf("there is no section %q", found[1]))
		case found[3] != "<!-- /bench -->":
			err = errors.Join(err, fmt.Errorf("the section %q does not end with <!-- /bench -->", found[1]))
		default:
			return marked(found[1], sections[i].render(r))
		}
		return old
	})
	return filled, err
}
