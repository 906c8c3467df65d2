#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/load/formats.h"

namespace stillvox::load {
namespace {

constexpr int kWidth = 760;
constexpr int kLeft = 70;
constexpr int kRight = 730;
constexpr int kTop = 40;
constexpr int kBottom = 300;
constexpr int kLegendTop = 360;
constexpr int kLine = 18;
// Okabe and Ito's colours, which the colour-blind can tell apart.
constexpr const char* kColours[] = {"#0072b2", "#d55e00", "#009e73",
                                    "#cc79a7", "#e69f00", "#56b4e9"};

struct Series {
  std::string label;
  std::vector<std::pair<double, double>> points;
};

using Ticks = std::vector<std::pair<double, std::string>>;

// The y axis is always in milliseconds. Both axes run from zero to their last tick.
struct Chart {
  std::string title;
  std::string x_label;
  Ticks x_ticks;
  std::vector<Series> series;

  int height() const { return kLegendTop + kLine * static_cast<int>(series.size()); }
};

// Round numbers from zero to at least `most`.
Ticks EvenTicks(double most) {
  most = std::max(most, 1e-3);
  double step = std::pow(10, std::floor(std::log10(most / 5)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (most / step > 6) step *= factor;
  }
  Ticks ticks;
  for (int i = 0; (i - 1) * step < most; ++i) ticks.emplace_back(i * step, absl::StrCat(i * step));
  return ticks;
}

// A label may hold a file's name, and so any bytes. XML takes only UTF-8, and not all of that.
std::string Escape(const std::string& text) {
  using Json = nlohmann::json;
  constexpr char kReplacement[] = "\uFFFD";
  std::string valid = Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
  std::ranges::replace_if(valid, absl::ascii_iscntrl, ' ');
  return absl::StrReplaceAll(valid, {{"&", "&amp;"},
                                     {"<", "&lt;"},
                                     {">", "&gt;"},
                                     {"\uFFFE", kReplacement},
                                     {"\uFFFF", kReplacement}});
}

std::string Text(double x, double y, const char* anchor, const std::string& text,
                 const char* colour = "#222") {
  return absl::StrFormat("<text x='%.1f' y='%.1f' text-anchor='%s' fill='%s'>%s</text>\n", x, y,
                         anchor, colour, Escape(text));
}

std::string Draw(const Chart& chart) {
  double highest = 0;
  for (const Series& series : chart.series) {
    for (const auto& point : series.points) highest = std::max(highest, point.second);
  }
  const Ticks y_ticks = EvenTicks(highest);
  const auto x = [&](double v) {
    return kLeft + v / chart.x_ticks.back().first * (kRight - kLeft);
  };
  const auto y = [&](double v) { return kBottom - v / y_ticks.back().first * (kBottom - kTop); };

  std::string svg = Text(kLeft, kTop - 16, "start", chart.title) +
                    Text((kLeft + kRight) / 2.0, kBottom + 38, "middle", chart.x_label);
  for (const auto& [value, label] : y_ticks) {
    absl::StrAppendFormat(&svg, "<path d='M%d %.1fH%d' stroke='#ddd'/>\n%s", kLeft, y(value),
                          kRight, Text(kLeft - 8, y(value) + 4, "end", label));
  }
  for (const auto& [value, label] : chart.x_ticks) {
    absl::StrAppendFormat(&svg, "<path d='M%.1f %dV%d' stroke='#ddd'/>\n%s", x(value), kTop,
                          kBottom, Text(x(value), kBottom + 18, "middle", label));
  }
  for (size_t i = 0; i < chart.series.size(); ++i) {
    const char* colour = kColours[i % std::size(kColours)];
    std::string line;
    for (const auto& [px, py] : chart.series[i].points) {
      absl::StrAppendFormat(&line, "%.1f,%.1f ", x(px), y(py));
      absl::StrAppendFormat(&svg, "<circle cx='%.1f' cy='%.1f' r='2.5' fill='%s'/>\n", x(px), y(py),
                            colour);
    }
    absl::StrAppendFormat(
        &svg, "<polyline points='%s' fill='none' stroke='%s'/>\n%s", line, colour,
        Text(kLeft, kLegendTop + kLine * i, "start", chart.series[i].label, colour));
  }
  return svg;
}

// x is the number of nines, which spreads out the tail.
Chart PercentileChart(const Summary& run) {
  Chart chart{"Latency in ms",
              "percentile",
              {{0, "0"}, {std::log10(2), "50"}, {1, "90"}, {2, "99"}, {3, "99.9"}}};
  const auto add = [&](const std::string& label, const Distribution& values) {
    if (values.size() == 0) return;
    Series& series = chart.series.emplace_back(Series{label});
    for (int tenths = 0; tenths <= 30 && std::pow(10, tenths / 10.0) <= values.size(); ++tenths) {
      series.points.emplace_back(tenths / 10.0, values.Quantile(1 - std::pow(10, -tenths / 10.0)));
    }
  };
  for (const Figures& kind : run.kinds) add(kind.label, kind.latency);
  add("refusals", run.all.refusal_latency);
  return chart;
}

Chart SearchChart(const Report& report) {
  Series p99{"p99 of the jobs that gave a result"};
  for (const Summary& run : report.runs) {
    if (run.plan.rate == 0 || run.all.latency.size() == 0) continue;
    p99.points.emplace_back(run.plan.rate, run.all.latency.Quantile(0.99));
  }
  std::ranges::sort(p99.points);
  const Ticks ticks = EvenTicks(p99.points.empty() ? 1 : p99.points.back().first);
  const Series target{"target",
                      {{0, *report.p99_target}, {ticks.back().first, *report.p99_target}}};
  return {"Latency in ms", "offered jobs a second", ticks, {p99, target}};
}

}  // namespace

std::string FormatSvg(const Report& report) {
  std::vector<Chart> charts = {PercentileChart(report.main_run())};
  if (report.p99_target) charts.push_back(SearchChart(report));
  std::string body;
  int height = 0;
  for (const Chart& chart : charts) {
    absl::StrAppend(&body, "<g transform='translate(0 ", height, ")'>\n", Draw(chart), "</g>\n");
    height += chart.height();
  }
  return absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' "
      "font-size='13'>\n<rect width='100%%' height='100%%' fill='white'/>\n%s</svg>\n",
      kWidth, height, body);
}

}  // namespace stillvox::load
